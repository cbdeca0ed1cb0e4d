"""Each argument of each public call is replaced by huge values in turn. Whatever is said about them fits a screen."""

import json
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from screens import fits_a_screen

import embedkit as ek
from embedkit import interop, pipeline, processors, sharding, training

LONG = "x" * 3000
NAME, OTHER, KEY = LONG + "n", LONG + "o", LONG + "k"
HUGE = {
    "text": "y" * 5000,
    "lines": "y\n" * 100,
    "folders": "y/" * 2500,
    "bytes": b"y" * 5000,
    "JSON": json.dumps({"version": 1, "specs": [{LONG: LONG}]}),
    "an integer": 10**5000,
    "a list": [LONG + str(i) for i in range(20)],
    "a list of lists": [[LONG], [LONG]],
    "a list of integers": list(range(2000)),
    "a set": {LONG, NAME},
    "a dict of text": {LONG: LONG},
    "a dict of lists": {LONG: [[LONG]], NAME: [[LONG]]},
    "a dict of numbers": {NAME: 10**5000},
    "records": np.zeros(2, [(LONG, "f4")]),
    "an object": SimpleNamespace(text=LONG),
    "a function": partial(lambda *_, **__: LONG, LONG),
}


def calls():
    """Calls that succeed, as (function, keywords). Every name in their models is long."""
    rows = np.ones((4, 4), np.float32)
    table, vector, ids = ek.Table(NAME, rows.copy()), rows[:1], {"ids": [0], "offsets": [0, 1]}
    remap, vocabulary = processors.Remap([LONG]), processors.Vocabulary(3)
    features = [ek.Feature(NAME, table), ek.Feature(OTHER, ek.Table(OTHER, rows.copy()), key=KEY, processors=[remap])]
    engine, raw = ek.Engine(features), {NAME: [0], KEY: [LONG]}
    batch, grad, sgd = ek.Batch([NAME], [0], [0, 1]), np.ones((1, 8)), training.SGD(1)
    trainer = training.Trainer(engine, sgd, track_changes=True)
    since = engine.version
    trainer.save("model")
    trainer.save_delta("delta", since)
    live = training.Trainer(ek.Engine([ek.Feature(NAME, ek.Table(NAME, rows.copy()), processors=[vocabulary])]), sgd)
    live.prepare({NAME: [LONG]})
    search = {"queries": vector, "k": 1, "metric": "dot", "exclude": None, "allow": None}
    kernel, options = {"out": None, "threads": 1}, {"backend": "cpu", "bad_ids": "raise", "threads": 1}
    pooling = {"pooling": "sum", "weights": None, "padding_id": None}
    unary = {"weights": rows[:1], "table_offsets": [0, 4], **ids}
    spec, worker = ek.TableSpec(NAME, 4, 4, "float32"), sharding.Worker(NAME, "1GB")
    plan = sharding.plan([spec], [worker])
    config = {"features": {NAME: {"table": NAME, "pooling": "sum"}}, "tables": {NAME: {"tensor": NAME}}}

    def call(function, /, **keywords):
        return function, keywords

    return [
        call(ek.Batch, keys=[NAME], weights=None, **ids),
        call(ek.Batch.from_lengths, keys=[NAME], ids=[0], lengths=[1], weights=None),
        call(ek.Batch.from_lists, bags=raw, weights=None, numbers=()),
        call(batch.replace, weights=None, **ids),
        call(batch.take, samples=[0]),
        call(batch.keep, mask=[True]),
        call(lambda key: batch[key], key=NAME),
        call(ek.Batch.concat, batches=[batch]),
        call(ek.Table, name=NAME, data=rows, format=None),
        call(ek.Table.random, name=NAME, rows=4, dim=4, std=1, seed=0, format="float32"),
        call(table.astype, format="int8"),
        call(ek.TableSpec, name=NAME, rows=4, dim=4, format="int8", ids_per_sample=1),
        call(ek.Feature, name=NAME, table=table, pooling="sum", key=KEY, processors=(), padding_id=None),
        call(partial(ek.Feature, NAME, table), pooling=None, length=2, pad="end"),
        call(
            lambda processor: ek.Engine([ek.Feature(NAME, table, processors=[processor])]).lookup(raw),
            processor=processors.Remap([0]),
        ),
        call(ek.Engine, features=features, **options),
        call(engine.lookup, batch=raw, out=None, shared=None),
        call(lambda first, second: engine.lookup({NAME: first, KEY: second}), first=[0], second=[LONG]),
        call(engine.prepare, batch=raw, shared=None),
        call(lambda name: engine.select(name), name=NAME),
        call(engine.read, columns=raw, weights=None),
        call(engine.top_k, feature=NAME, **search),
        call(engine.top_k, feature=OTHER, **search),
        call(engine.astype, format="int8"),
        call(engine.updated, feature=NAME, ids=[0], vectors=vector),
        call(engine.updated, feature=OTHER, ids=[KEY], vectors=vector),
        call(engine.to_arrow, pooled=engine.lookup(raw)),
        call(ek.load("model").apply, path="delta"),
        call(ek.choose_formats, engine=engine, budget="1GB"),
        call(ek.save, engine=engine, path="saved", metadata=None),
        call(ek.load, path="model", **options),
        call(ek.embedding, table=table, ids=[0], **kernel),
        call(ek.embedding_bag, table=table, **ids, **pooling, **kernel),
        call(ek.embedding_bag_backward, table=table, grad=vector, **ids, **pooling),
        call(ek.unary_embedding_bag, **unary, **kernel),
        call(ek.unary_embedding_bag_backward, grad=np.ones((1, 1, 1)), **unary, **kernel),
        call(ek.prepack, weights=rows, format="int8", **kernel),
        call(ek.unpack, packed=ek.prepack(rows), format="int8", **kernel),
        call(ek.to_bfloat16, values=rows, **kernel),
        call(ek.from_bfloat16, values=ek.to_bfloat16(rows), **kernel),
        call(ek.score, table=table, queries=vector, **ids, **kernel),
        call(ek.top_k, table=table, **search),
        call(ek.Index, table=table, threads=1),
        call(ek.Index(table).top_k, **search),
        call(lambda name: ek.make_processor(name, buckets=2), name="hash"),
        call(interop.from_checkpoint, path={NAME: rows}, config=config, **options),
        call(processors.Bucketize, edges=[1]),
        call(processors.Bucketize.fit, values=[1, 2, 3], buckets=2),
        call(processors.Cross, buckets=2, edges=None),
        call(processors.Hash, buckets=2),
        call(processors.Modulo, buckets=2),
        call(processors.PositionWeighted, weights=[1]),
        call(processors.Remap, ids=[LONG], rows=None, unknown="drop"),
        call(processors.Remap.fit, values=[LONG], min_count=1, max_size=None, unknown_rows=0),
        call(remap.ids_of, rows=[0]),
        call(processors.Truncate, length=1, keep="first"),
        call(processors.Vocabulary, capacity=1, min_count=1, unknown="drop"),
        call(vocabulary.ids_of, rows=[0]),
        call(lambda function: pipeline.Call(function), function=len),
        call(
            lambda records, outputs: list(pipeline.Pipeline(records, outputs)),
            records=[raw],
            outputs=pipeline.record[NAME],
        ),
        call(sharding.Worker, name=NAME, memory=1, host=None, disk=0),
        call(sharding.plan, specs=[spec], workers=[worker], batch_size=1, strategies=None),
        call(sharding.Plan.from_json, text=plan.to_json()),
        call(lambda plan: ek.Engine(features[:1], backend=sharding.ShardedBackend(plan)), plan=plan),
        call(sharding.sizes.optimizer_bytes, spec=spec, optimizer=sgd),
        call(training.Adagrad, lr=1, eps=1, weight_decay=0, initial=0),
        call(training.Adam, lr=1, betas=(0.5, 0.5)),
        call(lambda name: training.make_optimizer(name, lr=1), name="sgd"),
        call(training.Trainer, engine=engine, optimizer=sgd, processors=None, seed=0, fixed_rows=None, init=1),
        call(live.prepare, batch={NAME: [LONG]}, shared=None, features=None, now=None),
        call(live.forget, key=NAME, ids=[KEY]),
        call(live.expire, before=0, features=[NAME]),
        call(live.assign, feature=NAME, ids=[KEY], vectors=vector),
        call(trainer.step, batch=raw, grad=grad, shared=None),
        call(trainer.updated, feature=NAME, ids=[0], vectors=vector),
        call(trainer.save, path="checkpoint", metadata=None),
        call(trainer.save_delta, path="delta", since=since, format=None),
        call(training.Trainer.load, path="model", threads=1, backend="cpu"),
        call(training.ranking_metrics, found=[[0]], relevant=[[0]]),
        call(training.softmax_loss, queries=vector, items=vector, ids=None, log_q=None, temperature=1),
    ]


def said_by(function, keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            function(**keywords)
        except Exception as error:
            yield from [str(error), *getattr(error, "__notes__", [])]
    yield from (str(warning.message) for warning in caught)


@pytest.mark.parametrize("huge", HUGE)
def test_what_is_said_of_a_huge_argument_fits_a_screen(huge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    too_long = []
    for function, keywords in calls():
        function(**keywords)
        for name in keywords:
            for message in said_by(function, keywords | {name: HUGE[huge]}):
                if not fits_a_screen(message):
                    called = getattr(function, "__qualname__", "a partial")
                    too_long.append(f"{called}({name}=): {message[:70]!r} ... {message[-50:]!r}")
    assert not too_long, "\n".join(too_long)
