"""Functions that run on every rank, and use `Engine` and `Trainer` beside one process that gets all ranks' batches."""

import copy
import errno
import fcntl
import os
import pickle
import resource
import signal
from unittest import mock

import numpy as np
import pytest
from backend_cases import assert_close
from made_up import clicks
from random_models import chance, draw_model, pick
from random_plans import STRATEGIES, draw_plan, halves_of_columns, mixture, plan_of
from random_requests import draw_shared_keys, from_lists
from random_training import draw_optimizer, with_learners

import embedkit as ek
from embedkit.containers.container import Container
from embedkit.distributed import DistributedBackend
from embedkit.processors import PositionWeighted, Remap, Vocabulary
from embedkit.training import SGD, Adagrad, Adam, Trainer


def tensors_of(path):
    container = Container(path)
    return {name: container.array(name, mmap=False) for name in container.tensors}


def assert_same_files(found, wanted, compare=np.testing.assert_array_equal):
    found, wanted = tensors_of(found), tensors_of(wanted)
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        (compare if array.dtype == np.float32 else np.testing.assert_array_equal)(found[name], array)


def draw_request(rng, model, names):
    """(the features to look up, batch, shared, samples). Small, since each rank also does every other's work."""
    size, bags = pick(rng, [0, 1, 3, 8]), {}
    for key in model.keys:
        lengths = rng.integers(min(key.longest, 5) + 1, size=size)
        bags[key.name] = [[pick(rng, key.vocabulary) for _ in range(length)] for length in lengths]
    weights = {key: [rng.random(len(bag)).tolist() for bag in its] for key, its in bags.items() if chance(rng, 0.3)}
    if not (common := draw_shared_keys(rng, model, bags)):
        return rng.permutation(names)[: pick(rng, [2, None])].tolist(), from_lists(rng, bags, weights), None, size
    own = [{key: its for key, its in part.items() if key not in common} for part in (bags, weights)]
    shared = [{key: its[:1] for key, its in part.items() if key in common} for part in (bags, weights)]
    return names, from_lists(rng, *own), from_lists(rng, *shared), size


def twenty_steps_of_random_models(job):
    """Halfway, a model that can be saved resumes from its checkpoint under another plan."""
    for seed in range(4):
        rng = np.random.default_rng([seed, job.size, job.group is None])
        model = draw_model(rng)
        learns = bool(with_learners(rng, model))
        whole = ek.Engine(model.features, bad_ids=model.bad_ids, threads=1)
        whole = whole.astype({name: "float32" for name in whole.tables if chance(rng, 0.85)})
        optimizers = {name: draw_optimizer(rng) for name, table in whole.tables.items() if table.format == "float32"}
        options = {"processors": draw_optimizer(rng) if learns else None}
        options["fixed_rows"] = {name: [0] for name in optimizers if chance(rng, 0.3)}
        backend = DistributedBackend(job.group, draw_plan(rng, whole.tables.values(), job.size))
        spread = ek.Engine(whole.astype({}).features, backend=backend, bad_ids=model.bad_ids, threads=1)
        alone, together = Trainer(whole, optimizers, **options), Trainer(spread, optimizers, **options)
        for step in range(20):
            for _ in range(pick(rng, [1, 1, 2])):
                for rank in range(job.size):
                    names, batch, shared, size = draw_request(rng, model, list(whole.columns))
                    grad, used = rng.standard_normal((size, whole.select(*names).width), np.float32), chance(rng, 0.8)
                    results = []
                    for trainer in [alone, together][: 1 + (rank == job.rank)]:
                        view = trainer.engine.select(*names)
                        results.append(view.lookup(batch, shared=shared))
                        if used:
                            trainer.accumulate(view.prepare(batch, shared=shared), grad)
                    assert_close(results[-1], results[0])
            assert together.gradient_norm() == pytest.approx(alone.gradient_norm(), rel=1e-3)
            together.step()
            alone.step()
            assert together.steps == alone.steps
            if model.savable and step in (9, 19):
                together.save("together.model")
                alone.save(f"alone-{job.rank}.model")
                assert_same_files("together.model", f"alone-{job.rank}.model", assert_close)
                backend = DistributedBackend(job.group, draw_plan(rng, whole.tables.values(), job.size))
                together = Trainer.load("together.model", backend=backend, threads=1)


def live_model(backend="cpu"):
    users, films = Vocabulary(12, min_count=2), Vocabulary(9, unknown=9)
    user, film = ek.Table.random("users", 12, 8, format="bfloat16"), ek.Table.random("films", 10, 12)
    features = [
        ek.Feature("user", user, processors=[users]),
        ek.Feature("film", film, processors=[films]),
        ek.Feature("seen", film, processors=[films]),
    ]
    return ek.Engine(features, backend=backend)


def vocabularies_and_deltas(job):
    """Sums of eighths are exact, so the files have the same bytes as one process's."""
    for seed, strategy in enumerate([*STRATEGIES, None]):
        rng = np.random.default_rng([seed, job.size])
        whole = live_model()
        plan = plan_of(whole.tables.values(), job.size, strategy or mixture(rng))
        spread = live_model(DistributedBackend(job.group, plan))
        alone, together = (Trainer(engine, Adagrad(0.1, initial=1), track_changes=True) for engine in (whole, spread))
        ek.save(spread, "base.model")
        served, first = ek.load("base.model", verify=True), whole.version
        for step in range(12):
            sizes = [pick(rng, [0, 2, 3]) for _ in range(job.size)]
            own, total = slice(sum(sizes[: job.rank]), sum(sizes[: job.rank + 1])), sum(sizes)
            columns = {
                "user": [f"u{id}" for id in rng.integers(20, size=total)],
                "film": rng.integers(-9, 9, total).tolist(),
                "seen": rng.integers(-9, 9, (total, 2)).tolist(),
            }
            grad = np.float32(rng.integers(-8, 9, (total, whole.width)) / 8)
            everything = alone.prepare(columns, now=step)
            prepared = together.prepare({key: its[own] for key, its in columns.items()}, now=step + job.rank / 4)
            np.testing.assert_array_equal(spread.lookup(prepared), whole.lookup(everything)[own])
            alone.step(everything, grad)
            together.step(prepared, grad[own])
            if step == 7:
                assert together.expire(6) == alone.expire(6)
                assert together.forget("film", [job.rank]) == alone.forget("film", list(range(job.size)))
            if step % 4 == 3:
                assert together.save_delta("together.delta", served.version) == spread.version
                assert served.apply("together.delta")
        together.save_delta("together.delta", ek.load("base.model").version, format="int8")
        alone.save_delta(f"alone-{job.rank}.delta", first, format="int8")
        assert_same_files("together.delta", f"alone-{job.rank}.delta")
        ek.save(served, f"served-{job.rank}.model")
        ek.save(whole, f"whole-{job.rank}.model")
        assert_same_files(f"served-{job.rank}.model", f"whole-{job.rank}.model")
        together.save("together.model")
        alone.save(f"alone-{job.rank}.model")
        assert_same_files("together.model", f"alone-{job.rank}.model")
        resumed = Trainer.load("together.model", backend=DistributedBackend(job.group))
        resumed.save("resumed.model")
        assert_same_files("resumed.model", "together.model")
        assert resumed.engine.version == spread.version


def small_trainer(job, strategy="row_wise"):
    table = ek.Table.random("t", 3000, 8)
    features = [
        ek.Feature("f", table, processors=[PositionWeighted([1.0, 2.0])]),
        ek.Feature("g", table, processors=[Remap(["a"], unknown="raise")]),
    ]
    engine = ek.Engine(features, backend=DistributedBackend(job.group, plan_of([table], job.size, strategy)))
    return Trainer(engine, Adam(0.1), processors=SGD(0.1))


def one_ranks_fault_changes_nothing(job):
    last, good, grad = job.size - 1, {"f": [[1, 2999]], "g": ["a"]}, np.ones((1, 16), np.float32)
    trainer = small_trainer(job)
    trainer.save("before.model")
    for fault, kind, message in [
        ({"f": [[3000]], "g": ["a"]}, IndexError, "id 3000 is outside table 't'"),
        ({"f": [[1]], "g": ["b"]}, (IndexError, ValueError), "'g'"),
        ({"f": [[1]]}, ValueError, "'g'"),
        (None, TypeError, "NoneType|neither"),
    ]:
        batch = fault if job.rank == last else good
        for call in (trainer.engine.lookup, lambda batch: trainer.step(batch, grad)):
            with pytest.raises(kind, match=f"^rank {last}: .*({message})"):
                call(batch)
    for bad in (grad[:, 1:], grad * np.nan, grad * 1e30):
        with pytest.raises(ValueError, match=r"^(rank \d|every rank): .*grad"):
            trainer.step(good, bad if job.rank == last else grad)
    if job.size > 1:
        with pytest.raises(RuntimeError, match=f"rank 0 is in step .* rank {last} is in save"):
            trainer.save("other.model") if job.rank == last else trainer.step(good, grad)
        with pytest.raises(ValueError, match="the ranks differ in the path"):
            trainer.save(f"other-{job.rank}.model")
        trainer.optimizer.lr += job.rank
        with pytest.raises(RuntimeError, match=r"learning rates \[0.1\].*learning rates \[1.1\]"):
            trainer.step(good, grad)
        trainer.optimizer.lr = 0.1
    trainer.step()
    assert trainer.steps == trainer.gradient_norm() == 0
    trainer.save("after.model")
    assert_same_files("after.model", "before.model")


def a_full_disk_leaves_the_old_file(job):
    """A limit on the size of files makes the last rank's writes fail as a full disk would."""
    for strategy in ("row_wise", halves_of_columns):
        trainer, last = small_trainer(job, strategy), job.size - 1
        trainer.save("kept.model")
        os.chmod("kept.model", 0o444)
        trainer.save("kept.model")
        assert os.stat("kept.model").st_mode & 0o777 == 0o444
        before = (job.folder / "kept.model").read_bytes()
        trainer.step({"f": [[1]], "g": ["a"]}, np.ones((1, 16)))
        limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000 if job.rank == last else limits[0], limits[1]))
        with pytest.raises(OSError, match=f"rank {last}: File too large: 'kept.model'") as caught:
            trainer.save("kept.model")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
        assert caught.value.errno == errno.EFBIG
        assert (job.folder / "kept.model").read_bytes() == before
        assert job.rank or not [name for name in os.listdir() if name.startswith(".kept.model")]


def whole_tables_are_refused_by_name(job):
    trainer = small_trainer(job)
    engine = trainer.engine
    for call in [
        lambda: engine.tables["t"].data,
        lambda: engine.astype("int8"),
        lambda: engine.astype({}),
        lambda: engine.updated("g", ["b"], np.ones((1, 8))),
        lambda: trainer.updated("g", ["b"], np.ones((1, 8))),
        lambda: engine.top_k("g", np.ones(8), 1),
        lambda: engine.apply("any.delta"),
        lambda: ek.Engine(engine.features),
        lambda: pickle.dumps(engine),
        lambda: pickle.dumps(engine.tables),
        lambda: copy.deepcopy(trainer),
    ]:
        with pytest.raises((ValueError, TypeError), match="DistributedBackend"):
            call()


def files_load_on_any_number_of_ranks(job):
    rng = np.random.default_rng(0)
    tables = [ek.Table(f, rng.random((40, 16))).astype(f) for f in ("float16", "int8_compact", "int4")]
    whole, batch = ek.Engine([ek.Feature(t.name, t, key="k") for t in tables]), {"k": [[job.rank, 39], [20]]}
    ek.save(whole, path := f"whole-{job.rank}.model")
    for strategy in STRATEGIES:
        backend = DistributedBackend(job.group, plan_of(tables, job.size, strategy))
        spread = ek.load(path, backend=backend, mmap=False, verify=True)
        assert_close(spread.lookup(batch), whole.lookup(batch))
        ek.save(spread, "spread.model")
        assert (job.folder / "spread.model").read_bytes() == (job.folder / path).read_bytes()
    with pytest.raises(FileNotFoundError, match=f"rank {job.size - 1}: No such file"):
        ek.load("absent.model" if job.rank == job.size - 1 else path, backend=backend)


def ranks_that_part_ways_are_stopped(job):
    if job.size == 1:
        return
    first, tables = job.rank == 0, [ek.Table(name, np.zeros((6, 1))) for name in "abc"]
    engines = [
        ek.Engine(
            [ek.Feature(t.name, t, processors=[Vocabulary(6)] if t.name == "c" else []) for t in tables],
            backend=DistributedBackend(job.group, plan_of(tables, job.size, "row_wise")),
        )
        for _ in range(2)
    ]
    with pytest.raises(RuntimeError, match="same calls in the same order"):
        engines[first].select("a").lookup({"a": [0, 5]})
    trainers = {name: Trainer(engines[0].select(name), SGD(1)) for name in "ab"}
    with pytest.raises(RuntimeError, match=r"trainer 1 of model .* trainer 2 of model"):
        trainers["a"].step({"a": [5]}, [[1.0]]) if first else trainers["b"].step({"b": [0]}, [[1.0]])

    trainer = Trainer(engines[0], {"a": SGD(0.1), "b": SGD(0.5), "c": SGD(0.1)})
    trainer.optimizer["c"].lr = 0.1 if first else 0.5
    with pytest.raises(RuntimeError, match="learning rates"):
        trainer.step(engines[0].select("a").prepare({"a": [5]}), [[1.0]])
    (vocabulary,) = engines[0].features[2].processors
    other = ek.Engine([ek.Feature("c", tables[2], processors=[vocabulary])]) if first else None
    with pytest.raises(ValueError, match=r"rank 0: .* also in another engine"):
        trainer.prepare({"c": [job.rank]}, features="c")
    del other
    assert vocabulary.count == 0 and not engines[0].lookup(dict.fromkeys("abc", range(6))).any()


def no_rank_is_left_waiting(job):
    last, table = job.size - 1, ek.Table.random("t", 6, 1)
    with pytest.raises(ValueError, match=f"rank {last}: threads"):
        ek.Engine([ek.Feature("f", table)], backend=DistributedBackend(job.group), threads=int(job.rank != last))

    def interrupting(batch):
        if job.rank == last:
            trainer.save("inside.model")
        return batch

    interrupting.pure = True
    engine = ek.Engine([ek.Feature("f", table, processors=[interrupting])], backend=DistributedBackend(job.group))
    trainer = Trainer(engine, SGD(1))
    with pytest.raises(RuntimeError, match=f"rank {last}: save was called during step"):
        trainer.step({"f": [0]}, [[1.0]])


def a_forked_child_is_refused(job):
    engine, batch = small_trainer(job).engine, {"f": [[1]], "g": ["a"]}
    if not (child := os.fork()):
        try:
            signal.alarm(30)
            with pytest.raises(RuntimeError, match="lookup on a DistributedBackend cannot run in a forked child"):
                engine.lookup(engine.prepare(batch))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and engine.lookup(batch).any()


def nothing_is_read_from_a_checkpoint_once_training_has_resumed(job):
    """On NFS, the file goes stale when another machine replaces it. Emptying it has the like effect."""
    ids, tables = (
        Remap(np.arange(200_000) * 3),
        [ek.Table.random("t", 200_000, 1), ek.Table.random("q", 9, 16, format="int8")],
    )
    features = [ek.Feature("f", tables[0], processors=[ids]), ek.Feature("g", tables[1])]
    plan, batch = plan_of(tables, job.size, ["row_wise", halves_of_columns]), {"f": [599_997], "g": [8]}
    Trainer(whole := ek.Engine(features), {"t": SGD(1)}).save(path := f"stale-{job.rank}.model")
    trainer = Trainer.load(path, backend=DistributedBackend(job.group, plan))
    os.truncate(path, 0)
    assert_close(trainer.engine.lookup(batch), whole.lookup(batch))
    trainer.save("fresh.model")
    assert_close(ek.load("fresh.model").lookup(batch), whole.lookup(batch))


def damage_is_found_before_it_is_spread(job):
    ek.save(ek.Engine([ek.Feature("f", ek.Table("t", np.ones((99, 8))))]), path := f"damaged-{job.rank}.model")
    with open(path, "r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    with pytest.raises(ValueError, match="damaged: tensor"):
        ek.load(path, backend=DistributedBackend(job.group))
    with pytest.raises(ValueError, match="damaged: tensor"):
        ek.Engine(ek.load(path, mmap=True, verify=False).features, backend=DistributedBackend(job.group))


def widening_writes(obeys_dsync):
    """`os.pwrite` as in an NFS client that fills each page from its cache, which lacks other machines' writes."""
    pwrite, cache = os.pwrite, bytearray(1 << 20)

    def widened(descriptor, data, offset):
        cache[offset : offset + len(data)] = data
        if obeys_dsync and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DSYNC:
            return pwrite(descriptor, data, offset)
        first, end = offset - offset % 4096, offset + len(data)
        pwrite(descriptor, cache[first : end + -end % 4096], first)
        return len(data)

    return mock.patch.object(os, "pwrite", widened)


def a_client_that_widens_writes_never_damages_the_file(job):
    if job.size == 1:
        return
    trainer = small_trainer(job)
    trainer.save("local.model")
    with widening_writes(obeys_dsync=True):
        trainer.save("nfs.model")
    assert_same_files("nfs.model", "local.model")
    with widening_writes(obeys_dsync=False), pytest.raises(OSError, match="lost bytes"):
        trainer.save("nfs.model")
    assert_same_files("nfs.model", "local.model")


def one_ranks_out_that_overflows_raises_on_all(job):
    table = ek.Table("t", np.full((3, 2), 30_000.0))
    backend = DistributedBackend(job.group, plan_of([table], job.size, "row_wise"))
    engine, last = ek.Engine([ek.Feature("f", table)], backend=backend), job.size - 1
    with pytest.raises(ValueError, match=f"rank {last}: .*float16"):
        engine.lookup({"f": [[0, 1, 2]]}, out=np.empty((1, 2), np.float16 if job.rank == last else np.float32))
    assert (engine.lookup({"f": [[0, 2]]}, out=np.empty((1, 2), np.float16)) == 60_000).all()


def a_factorization_machine_learns_from_every_ranks_rows(job):
    """Each rank has some cities that no other has, and its own number of rows."""
    frame, test = clicks(2400), clicks(500, seed=1)
    own = frame[frame["city"].str[1:].astype(int) % job.size == job.rank][7 * job.rank :]
    model = ek.models.FactorizationMachine(4, batch_size=64, backend=DistributedBackend(job.group)).fit(own)
    model.partial_fit(own).save(job.folder / "clicks")
    np.testing.assert_allclose(model.predict(test), ek.models.load(job.folder / "clicks").predict(test), atol=1e-6)
    assert ek.models.evaluate(model, test)["auc"] > 0.85


CASES = [
    a_factorization_machine_learns_from_every_ranks_rows,
    a_forked_child_is_refused,
    nothing_is_read_from_a_checkpoint_once_training_has_resumed,
    damage_is_found_before_it_is_spread,
    a_client_that_widens_writes_never_damages_the_file,
    one_ranks_out_that_overflows_raises_on_all,
    twenty_steps_of_random_models,
    vocabularies_and_deltas,
    one_ranks_fault_changes_nothing,
    a_full_disk_leaves_the_old_file,
    whole_tables_are_refused_by_name,
    files_load_on_any_number_of_ranks,
    no_rank_is_left_waiting,
    ranks_that_part_ways_are_stopped,
]
