"""A small model with every format and built-in processor, and tools to damage its file."""

import json
import zlib

import numpy as np
from reference import RELEASED_FORMATS

import embedkit as ek
from embedkit.processors import (
    Bucketize,
    Cross,
    Hash,
    Modulo,
    PositionWeighted,
    Remap,
    Truncate,
    Unweighted,
    Vocabulary,
)
from embedkit.training import SGD, Adagrad, Adam, RowwiseAdagrad, Trainer

BATCH = ek.Batch.from_lists({"k": [[0, 1, 2], []]}, {"k": [[1, 2, 4], []]})
# The first column of each feature, for the first sample; row r holds r + 1.
FIRST_COLUMNS = [17, 8, 6, 7.75, 13, 4]


def small_model():
    values = np.repeat(np.arange(1.0, 4)[:, None], 4, axis=1)
    tables = [ek.Table(format, values).astype(format) for format in RELEASED_FORMATS]
    last_two = Truncate(2, keep="last")
    options = [
        {},
        {"pooling": "mean", "processors": [last_two]},
        {"processors": [Unweighted()]},
        {"processors": [last_two, PositionWeighted([0.4375, 0.5])]},
        {"processors": [Remap([2, 0, 2**40], [2, 0, 1])]},
        {"pooling": "max", "padding_id": 1, "processors": [Modulo(2), Truncate(3), PositionWeighted([2, 1, 0.25])]},
    ]
    return ek.Engine([ek.Feature(f"f{i}", table, key="k", **options[i]) for i, table in enumerate(tables)])


RAW_REQUEST = {"title": [["Amélie", "Big", "Heat"], None], "id": [[2**64 - 1, 7], None], "price": [10.5, None]}
RAW_FIRST_COLUMNS = [3, 0, 2, 1, 7, 3, 5, 3, 13, 30480]
METADATA = {"trained on": "années 90", "": "two\nlines"}


def small_raw_model():
    """What version 2 added. It is saved with `METADATA`."""
    table = ek.Table("t", np.repeat(np.arange(1.0, 4)[:, None], 16, axis=1))
    compact = ek.Table("compact", np.full((2, 16), 30480.0)).astype("int8_compact")
    titles = Remap(["Heat", "Amélie", ""])
    features = [
        ek.Feature("title", table, processors=[titles]),
        ek.Feature("recent", table, key="title", pooling=None, length=3, pad="start", processors=[titles]),
        ek.Feature("binary", table, key="title", processors=[Remap([b"\xff", b"Big"], [0, 2], unknown=1)]),
        ek.Feature("id", table, processors=[Remap([2**64 - 1, 5], [2, 2])]),
        ek.Feature("hashed", table, key="title", processors=[Hash(3)]),
        ek.Feature("price", table, processors=[Bucketize([1, 10.5])]),
        ek.Feature("pair", table, key=("title", "id"), processors=[Cross(3)]),
        ek.Feature("compact", compact, key="price", processors=[Bucketize([2**60 + 1])]),
    ]
    return ek.Engine(features)


TRAINING_REQUEST = {"title": [["Heat", "Up", "Big"], ["Up"]]}


def small_trainer():
    """A table for each optimizer, and a processor that learns."""
    chain = [Remap(["Heat", "Alien", "Up"]), PositionWeighted([1, 0.5])]
    adam = Adam(0.125, betas=(0.5, 0.75))
    optimizers = {"a": SGD(0.125), "b": Adagrad(0.25), "c": RowwiseAdagrad(0.5, weight_decay=0.125), "d": adam}
    tables = [ek.Table(name, np.arange(6.0).reshape(3, 2) / 4) for name in optimizers]
    features = [ek.Feature(table.name, table, key="title", processors=chain) for table in tables]
    return Trainer(ek.Engine(features), optimizers, processors=adam, seed=3)


def train(trainer, request=TRAINING_REQUEST):
    trainer.step(request, trainer.engine.lookup(request) - 1)


LIVE_REQUEST = {"word": [["new", "é", "gone", ""]], "id": [[2**64 - 1, 5]]}
LIVE_FIRST_COLUMNS = {"base": [7, 3], "delta": [11.5, 3.5]}


def write_live_model(folder):
    """What version 3 added: a model with vocabularies and padding of text, a delta for it, and a checkpoint."""
    words = ek.Feature(
        "word",
        ek.Table("words", np.zeros((3, 16))),
        padding_id="",
        processors=[Vocabulary(3), PositionWeighted([1, 1, 1])],
    )
    ids = ek.Feature("id", ek.Table("ids", np.zeros((3, 16))), processors=[Vocabulary(2, min_count=2, unknown=2)])
    trainer = Trainer(
        ek.Engine([words, ids]), SGD(1), processors=SGD(0), fixed_rows={"ids": [2]}, init=0, track_changes=True
    )

    def add(words, ids, amounts):
        trainer.step(trainer.prepare({"word": words, "id": ids}), -np.repeat(amounts, 16, axis=1))

    add(["é", "gone"], [2**64 - 1] * 2, [[3, 1], [4, 2]])
    ek.save(trainer.engine.astype({"ids": "int8"}), folder / "version-3.safetensors")
    since = trainer.engine.version
    trainer.forget("word", ["gone"])
    add(["new", "é"], [2**64 - 1, 5], [[8, 0.5], [0.5, 9]])
    trainer.save_delta(folder / "version-3.delta", since, format={"ids": "int8"})
    trainer.save(folder / "version-3-checkpoint.safetensors")


def split_file(raw):
    size = int.from_bytes(raw[:8], "little")
    return json.loads(raw[8 : 8 + size]), raw[8 + size :]


def join_file(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def with_header(raw, change):
    header, data = split_file(raw)
    change(header)
    return join_file(header, data)


def with_manifest(raw, change):
    """A file whose manifest was changed, with the checksum to match."""

    def rewrite(header):
        metadata = header["__metadata__"]
        change(manifest := json.loads(metadata["embedkit_manifest"]))
        metadata["embedkit_manifest"] = text = json.dumps(manifest)
        metadata["embedkit_manifest_crc32"] = f"{zlib.crc32(text.encode()):08x}"

    return with_header(raw, rewrite)
