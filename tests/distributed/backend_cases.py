"""Functions that run on every rank, and drive `compile` and `compile_training` beside the CPU backend's."""

import numpy as np
import pytest
from example_plugins import Momentum
from random_models import chance, draw_model, pick
from random_plans import STRATEGIES, draw_plan, halves_of_columns, mixture, plan_of
from random_requests import draw_bags, from_lists
from random_training import OPTIMIZERS, draw_optimizer

import embedkit as ek
from embedkit.backends import CpuBackend
from embedkit.distributed import DistributedBackend
from embedkit.engine.adapting import as_backend_features
from embedkit.plugins.protocols import Example
from embedkit.training import SGD, Adam, RowwiseAdagrad

OPTIONS = {"bad_ids": "raise", "threads": 1}


def look_up(lookup, batch, width, dtype=np.float32):
    out = np.full((batch.size, width), 7, dtype)
    return out, lookup(batch, out)


def all_rows(backend, table):
    lookup = backend.compile([ek.Feature("rows", table, pooling="max")], **OPTIONS)
    return look_up(lookup, ek.Batch(["rows"], np.arange(table.rows)[:, None], None), table.dim)[0]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 * (1 + np.abs(wanted).max(initial=0)))


def copy_of(features):
    tables = {f.table.name: f.table.astype(f.table.format) for f in features}
    return [ek.Feature(f.name, tables[f.table.name], pooling=f.pooling, padding_id=f.padding_id) for f in features]


def random_lookups_and_gradients(job):
    """Tables of every format. The quantized ones stay fixed, and still give their weights gradients."""
    for seed in range(8):
        rng = np.random.default_rng([seed, job.size, job.group is None])
        model = draw_model(rng)
        engine = ek.Engine(model.features, bad_ids=model.bad_ids)
        features, spread = as_backend_features(CpuBackend(), model.features)
        options = OPTIONS | {"bad_ids": model.bad_ids}
        backend = DistributedBackend(job.group, draw_plan(rng, engine.tables.values(), job.size))
        optimizers = {name: draw_optimizer(rng) for name, table in engine.tables.items() if table.format == "float32"}
        lookups = [its.compile(features, **options) for its in (backend, CpuBackend())]
        trainings = [its.compile_training(features, optimizers, **options) for its in (backend, CpuBackend())]
        batches = [engine.prepare(from_lists(rng, *draw_bags(rng, model))).plain for _ in range(job.size)]
        batches = [batch if spread is None else spread(batch) for batch in batches]
        dtype = pick(rng, [np.float32, np.float32, np.float16])
        (found, skipped), (wanted, all_skipped) = (look_up(f, batches[job.rank], engine.width, dtype) for f in lookups)
        np.testing.assert_allclose(found, wanted, rtol=2e-3 * (dtype == np.float16), atol=2e-3)
        assert skipped == all_skipped
        weighted = [f.name for f in features if chance(rng, 0.5)]
        examples = [Example(b, rng.standard_normal((b.size, engine.width), np.float32), weighted) for b in batches]
        (found,), wanted = trainings[0].collect([examples[job.rank]]), trainings[1].collect(examples)[job.rank]
        assert found.keys() == wanted.keys()
        for key in wanted:
            assert_close(found[key], wanted[key])
        assert trainings[0].norm() == pytest.approx(trainings[1].norm(), rel=1e-5)


def exact_example(rng, features):
    """Eighths add up exactly in any order. A mean's bags have one, two or four ids."""
    size, chosen = pick(rng, [0, 1, 9]), [features[i] for i in rng.permutation(len(features))[: rng.integers(1, 5)]]
    lengths = rng.choice([0, 1, 2, 4], len(chosen) * size)
    weights = rng.integers(1, 4, lengths.sum()) / 2 if chance(rng, 0.5) else None
    batch = ek.Batch.from_lengths([f.name for f in chosen], rng.integers(23, size=lengths.sum()), lengths, weights)
    return Example(batch, np.float32(rng.integers(-8, 9, (size, sum(f.table.dim for f in chosen))) / 8))


def same_bits_when_sums_are_exact(job):
    """So stochastic rounding goes by the global row and column, and a tie for a maximum goes to the first id."""
    for seed, strategy in enumerate([*STRATEGIES, None]):
        rng = np.random.default_rng([seed, job.size])
        tables = [
            ek.Table(f"t{i}", rng.integers(-1, 2, (23, 20)) / 4).astype(format)
            for i, format in enumerate(["float16", "bfloat16", "float32"] * 2)
        ]
        poolings = ("sum", "mean", "max")
        features = [ek.Feature(t.name + pooling, t, pooling=pooling) for t in tables for pooling in poolings]
        optimizers = {t.name: OPTIMIZERS[(i + seed) % len(OPTIMIZERS)](0.5) for i, t in enumerate(tables)}
        plan = plan_of(tables, job.size, strategy or mixture(rng))
        backend, alone = DistributedBackend(job.group, plan), copy_of(features)
        options = OPTIONS | {"fixed_rows": {"t0": [0, 22], "t2": [12]}}
        spread = backend.compile_training(features, optimizers, **options)
        whole = CpuBackend().compile_training(alone, optimizers, **options)
        for step in range(1, 9):
            examples = [[exact_example(rng, features) for _ in range(rng.integers(4))] for _ in range(job.size)]
            spread.collect(examples[job.rank])
            whole.collect([example for own in examples for example in own])
            assert spread.norm() == pytest.approx(whole.norm(), rel=1e-12)
            spread.stage(step, seed)()
            whole.stage(step, seed)()
        for table, feature in zip(tables, alone[:: len(poolings)], strict=True):
            np.testing.assert_array_equal(all_rows(backend, table), feature.table.data.astype(np.float32))


def replicas_stay_equal(job):
    table, rng = ek.Table.random("t", 50, 24), np.random.default_rng(job.rank)
    backend = DistributedBackend(job.group, plan_of([table], job.size, "replicated"))
    training = backend.compile_training([ek.Feature("f", table)], {"t": Adam(0.1)}, **OPTIONS)
    before = all_rows(backend, table)
    for step in (1, 2, 3):
        batch = ek.Batch(["f"], rng.integers(50, size=(99, 5)), None)
        training.collect([Example(batch, rng.standard_normal((99, 24), np.float32))])
        training.stage(step, 0)()
    after = all_rows(backend, table)  # from this rank's own replica
    assert (after != before).all()
    with backend.peers.operation("test"):
        assert len({rows.tobytes() for (rows,) in backend.peers.gather("rows", [after])}) == 1


def calls_do_not_depend_on_the_tables(job):
    for count in (3, 26):
        features = [ek.Feature(f"f{i}", ek.Table.random(f"t{i}", 10, 16)) for i in range(count)]
        backend, batch = DistributedBackend(job.group), ek.Batch([f.name for f in features], [[1]] * 8 * count, None)
        lookup = backend.compile(features, **OPTIONS)
        training = backend.compile_training(features, {f.table.name: RowwiseAdagrad(0.1) for f in features}, **OPTIONS)
        before = backend.traffic
        training.collect([Example(batch, look_up(lookup, batch, 16 * count)[0])])
        training.stage(1, 0)()
        assert backend.traffic["calls"] - before["calls"] == (6 if job.size > 1 else 4)
        sent, vectors = backend.traffic["bytes"] - before["bytes"], 8 * 16 * 4 * count
        assert vectors / 2 < sent < 2.5 * vectors + 3000 if job.size > 1 else sent == 0
        assert all(repr(f.table._storage).startswith("_RandomRows") for f in features)


class FailsOnRow9(Momentum):
    def update(self, values, grads, state, step):
        values[grads[:, 0] == 9] = np.nan


def faults_raise_on_every_rank(job):
    last = job.size - 1
    for strategy in ("table_wise", "row_wise", halves_of_columns):
        table = ek.Table.random("t", 10, 8)
        features, backend = (
            [ek.Feature("f", table)],
            DistributedBackend(job.group, plan_of([table], job.size, strategy)),
        )
        lookup, training = (
            backend.compile(features, **OPTIONS),
            backend.compile_training(features, {"t": FailsOnRow9(1)}, **OPTIONS),
        )
        before, grad = all_rows(backend, table), np.ones((1, 8), np.float32)
        good, bad = (ek.Batch(["f"], [[id if job.rank == last else 1]], None) for id in (9, 10))
        with pytest.raises(IndexError, match=f"^rank {last}: feature 'f', sample 0: id 10 is outside table 't'"):
            look_up(lookup, bad, 8)
        with pytest.raises(IndexError, match=f"^rank {last}: feature 'f', sample 0: id 10"):
            training.collect([Example(bad, grad)])
        with pytest.raises(ValueError, match=rf"^rank {last}: grad\[0, 0\] is inf"):
            training.collect([Example(good, grad * (np.inf if job.rank == last else 1))])
        training.collect([Example(good, grad * (9 if job.rank == last else 1))])
        with pytest.raises(ValueError, match=r"^rank \d: table 't'.*nan in the values of row 9"):
            training.stage(1, 0)
        if job.size > 1:
            with pytest.raises(RuntimeError, match=f"rank 0 is in lookup .* and rank {last} is in step"):
                training.collect([]) if job.rank == last else look_up(lookup, good, 8)
        np.testing.assert_array_equal(all_rows(backend, table), before)


def different_models_are_refused(job):
    odd = job.rank == 1
    table = ek.Table.random("t", 10, 8)
    for subject, feature in [
        ("table 't'", ek.Feature("f", ek.Table.random("t", 10, 8, seed=int(odd)))),
        ("table 't'", ek.Feature("f", ek.Table("t", np.full((2, 2), float(odd))))),
        ("feature 'f'", ek.Feature("f", table, pooling="max" if odd else "sum")),
        ("the processors of feature 'f'", ek.Feature("f", table, processors=[ek.processors.Remap([5 + odd])])),
    ]:
        if job.size > 1:
            with pytest.raises(ValueError, match=f"the ranks differ in {subject}: on rank 0 .* on rank 1"):
                DistributedBackend(job.group).compile([feature], **OPTIONS)
    if job.size > 1:
        with pytest.raises(ValueError, match="the ranks differ in the optimizer of table 't'"):
            DistributedBackend(job.group).compile_training([ek.Feature("f", table)], {"t": SGD(1 + odd)}, **OPTIONS)
    with pytest.raises(ValueError, match=f"the plan has 4 workers, but the group has {job.size} ranks"):
        DistributedBackend(job.group, plan_of([table], 4, "row_wise"))


def plans_count_the_optimizers_state(job):
    """Adam triples the table, which then needs every rank."""
    table = ek.Table.random("t", 100_000, 8)
    features, memory = [ek.Feature("f", table)], 3 * table.nbytes // job.size + 200_000
    backend = DistributedBackend(job.group, memory=memory)
    backend.compile(features, **OPTIONS)
    assert len(backend.plan.shards) == 1
    state = backend.compile_training(features, {"t": Adam(0.1)}, **OPTIONS).state["t"]
    assert len(backend.plan.shards) == job.size
    assert backend.plan.shards[job.rank].nbytes + sum(array.nbytes for array in state.values()) <= memory
    with pytest.raises(ValueError, match="table 't' needs"):
        DistributedBackend(job.group, memory=memory // 2).compile_training(features, {"t": Adam(0.1)}, **OPTIONS)


CASES = [
    random_lookups_and_gradients,
    same_bits_when_sums_are_exact,
    replicas_stay_equal,
    calls_do_not_depend_on_the_tables,
    faults_raise_on_every_rank,
    different_models_are_refused,
    plans_count_the_optimizers_state,
]
