"""A Vocabulary against a plain Python model, over seeded random histories."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest
from vocabularies import moved, put, saved_bytes

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.processors.id_mapping import entries_of
from embedkit.training import SGD, Trainer


class Model:
    def __init__(self, capacity, min_count):
        self.capacity, self.min_count = capacity, min_count
        self.rows, self.seen, self.counts = {}, {}, Counter()
        self.calls, self.latest = 0, None

    def free(self, id):
        del self.rows[id], self.seen[id]

    def see(self, parts, now, rows_after):
        """Follow one call, checking the rows that the vocabulary chose."""
        present = dict.fromkeys(id for part in parts for id in part)
        sightings = Counter(id for part in parts for id in part)
        new_rows = [rows_after[id] for id in present if id in rows_after and id not in self.rows]
        self.counts.update({id: count for id, count in sightings.items() if id not in self.rows})
        ready = [id for id in present if sightings[id] and self.counts[id] >= self.min_count]
        owners = {row: id for id, row in self.rows.items()}
        free = [row for row in range(self.capacity) if row not in owners]
        spare = sorted(moment for id, moment in self.seen.items() if id not in present)
        assert len(set(new_rows)) == len(new_rows) == min(len(ready), len(free) + len(spare))
        assert new_rows[: len(free)] == free[: len(new_rows)]
        if victims := [owners[row] for row in new_rows[len(free) :]]:
            quarter = sorted(self.seen.values())[: max(1, self.capacity // 4)][-1]
            for id in victims:
                assert id not in present
                assert self.seen[id] <= max(quarter, spare[len(victims) - 1])
                self.free(id)
        for id, row in zip(ready, new_rows, strict=False):
            self.rows[id] = row
            del self.counts[id]
        self.calls, self.latest = self.calls + 1, now if self.latest is None else max(now, self.latest)
        for id in present.keys() & self.rows.keys():
            self.seen[id] = max(now, self.seen.get(id, (now,))[0]), self.calls


class Run:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.capacity, self.text = int(random.choice([1, 3, 16, 40, 90])), seed % 2 == 1
        self.unknown = ["drop", self.capacity, range(self.capacity + 1, self.capacity + 5)][seed % 3]
        self.model = Model(self.capacity, int(random.integers(1, 4)))
        self.vocabulary, self.server = (
            Vocabulary(self.capacity, min_count=self.model.min_count, unknown=self.unknown) for _ in range(2)
        )
        self.train()
        self.now, self.steps = 1_800_000_000 * 10**9 if seed % 4 < 2 else -0.5, (-3 if seed % 5 == 0 else 0, 4)

    def train(self):
        table = ek.Table.random("t", self.vocabulary.table_rows, 1)
        self.trainer = Trainer(
            ek.Engine([ek.Feature(key, table, processors=[self.vocabulary]) for key in "abc"]), SGD(1)
        )

    def ids(self, most):
        numbers = self.random.integers(-self.capacity, self.capacity + 9, self.random.integers(most + 1)).tolist()
        return ["é" * abs(n % 7) + str(n) if n else "" for n in numbers] if self.text else numbers

    def expect_rows(self, result, batch, ids):
        known = self.model.rows
        as_remap = ek.processors.Remap(list(known), list(known.values()), unknown=self.unknown)(batch)
        assert result.ids.tolist() == as_remap.ids.tolist()
        assert result.offsets.tolist() == as_remap.offsets.tolist()
        assert self.vocabulary.known_mask(batch).tolist() == [id in known for id in ids]

    def prepare(self):
        most = 2 * self.capacity if self.random.random() < 0.1 else self.capacity // 8 + 2
        parts = [self.ids(most) for _ in range(self.random.integers(1, 4))]
        request = {key: [ids[:2], ids[2:]] for key, ids in zip("abc", parts, strict=False)}
        self.now += int(self.random.integers(*self.steps))
        prepared = self.trainer.prepare(request, features=list(request), now=self.now)
        rows = np.flatnonzero(self.vocabulary.row_mask())
        self.model.see(parts, self.now, dict(zip(self.vocabulary.ids_of(rows).tolist(), rows.tolist(), strict=True)))
        for key, ids in zip(request, parts, strict=True):
            batch = ek.Batch.from_lists({key: request[key]})
            self.expect_rows(prepared[key], batch, ids)
            self.expect_rows(self.vocabulary(batch), batch, ids)

    def expire(self):
        before = self.now - int(self.random.integers(40))
        old = [id for id, (time, _) in self.model.seen.items() if time < before]
        assert self.trainer.expire(before) == len(old)
        for id in old:
            self.model.free(id)

    def forget(self):
        self.trainer.forget("a", ids := self.ids(4))
        for id in ids:
            del self.model.counts[id]
            if id in self.model.rows:
                self.model.free(id)

    def rotate(self):
        """Change the entries directly, so that some ids move to each other's rows."""
        model = self.model
        if len(ids := list(model.rows)[:3]) > 1:
            rows = [model.rows[id] for id in ids]
            put(self.vocabulary, moved(entries_of(self.vocabulary).read(rows), np.roll(rows, 1)))
            model.calls += 1
            for id, row in zip(ids, np.roll(rows, 1).tolist(), strict=True):
                model.rows[id], model.seen[id] = row, (model.latest, model.calls)

    def resume(self):
        self.trainer = (
            copy.deepcopy(self.trainer) if self.random.random() < 0.5 else pickle.loads(pickle.dumps(self.trainer))
        )
        self.vocabulary = self.trainer.engine.features[0].processors[0]

    def publish(self):
        put(self.server, entries_of(self.vocabulary).read(self.random.permutation(self.capacity)))
        assert saved_bytes(self.server) == saved_bytes(self.vocabulary)

    def play(self, steps):
        moves = [self.prepare] * 15 + [self.expire, self.forget, self.rotate, self.resume, self.publish]
        for move in self.random.integers(len(moves), size=steps):
            moves[move]()
            rows = self.model.rows
            assert self.vocabulary.count == len(rows)
            assert np.flatnonzero(self.vocabulary.row_mask()).tolist() == sorted(rows.values())
            assert self.vocabulary.ids_of(list(rows.values())).tolist() == list(rows)


@pytest.mark.parametrize("seed", range(10))
def test_a_vocabulary_agrees_with_a_plain_model(seed):
    Run(seed).play(80)


@pytest.mark.slow
def test_a_vocabulary_agrees_with_a_plain_model_over_long_histories():
    for seed in range(100, 115):
        Run(seed).play(300)


@pytest.mark.parametrize("order", ["as admitted", "shuffled", "every eighth is old", "all at once"])
def test_a_large_vocabulary_evicts_from_its_oldest_quarter_and_expires_exactly(rng, order):
    """Its boundary comes from a sample, and `expire` passes over blocks of rows."""
    capacity = 40_000
    vocabulary, ids = Vocabulary(capacity), np.arange(capacity)
    trainer = Trainer(ek.Engine([ek.Feature("k", ek.Table.random("t", capacity, 1), processors=[vocabulary])]), SGD(1))
    trainer.prepare({"k": ids}, now=0)
    seen = np.zeros(2 * capacity)
    again = {"shuffled": rng.permutation(ids), "every eighth is old": ids[np.argsort(ids % 8)], "all at once": ids[:0]}
    for time, part in enumerate(np.array_split(again.get(order, ids), 100), 1):
        trainer.prepare({"k": part}, now=time)
        seen[part] = time
    for time in range(101, 161):
        new = capacity + (time - 101) * 300 + np.arange(300)
        trainer.prepare({"k": np.concatenate([new, refreshed := rng.choice(ids, 200)])}, now=time)
        after = vocabulary.ids_of(np.arange(capacity))
        victims = np.setdiff1d(ids, after, assume_unique=True)
        assert len(victims) == 300 and seen[victims].max() <= np.quantile(seen[ids], 0.25, method="lower")
        seen[new], seen[refreshed], ids = time, time, after
    assert trainer.expire(-1) == 0
    for before in (100, 100, 120):
        assert trainer.expire(before) == np.count_nonzero(seen[ids] < before)
        ids = ids[seen[ids] >= before]
        trainer.prepare({"k": [10**9]}, now=before)  # a late event, in a block that has been looked at
        assert trainer.expire(before + 0.5) == np.count_nonzero(seen[ids] <= before) + 1
        ids = ids[seen[ids] > before]
