"""A Vocabulary against a plain Python model, over seeded random histories."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.processors.entries import Change
from embedkit.processors.known_ids import raw_ids


def bits_of(ids):
    return ek.Batch.from_lists({"k": [list(ids)]}).ids.astype(np.int64)


def saved_bytes(vocabulary):
    _, options, arrays = vocabulary.state()
    return options, {name: array.tobytes() for name, array in (arrays | vocabulary.index_arrays()).items()}


class Model:
    def __init__(self, capacity, min_count):
        self.capacity, self.min_count = capacity, min_count
        self.rows, self.seen, self.counts = {}, {}, Counter()
        self.calls, self.latest = 0, None

    def free(self, id):
        del self.rows[id], self.seen[id]

    def see(self, parts, counted, now, new_rows):
        """Follow one call, checking the rows that the vocabulary chose. Returns the ids that get them."""
        present = dict.fromkeys(id for part in parts for id in part)
        sightings = Counter(id for part, counts in zip(parts, counted, strict=True) if counts for id in part)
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
        return ready[: len(new_rows)]


class Run:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.capacity, self.text = int(random.choice([1, 3, 16, 40, 90])), seed % 2 == 1
        self.unknown = ["drop", self.capacity, range(self.capacity + 1, self.capacity + 5)][seed % 3]
        self.model = Model(self.capacity, int(random.integers(1, 4)))
        self.vocabulary, self.server = (
            Vocabulary(self.capacity, min_count=self.model.min_count, unknown=self.unknown) for _ in range(2)
        )
        self.kernel = Vocabulary.merged([self.vocabulary])
        self.now, self.steps = 1_800_000_000 * 10**9 if seed % 4 < 2 else -0.5, (-3 if seed % 5 == 0 else 0, 4)

    def ids(self, most):
        numbers = self.random.integers(-self.capacity, self.capacity + 9, self.random.integers(most + 1)).tolist()
        return ["é" * abs(n % 7) + str(n) if n else "" for n in numbers] if self.text else numbers

    def expect_rows(self, result, batch, ids):
        known = self.model.rows
        as_remap = ek.processors.Remap(list(known), list(known.values()), unknown=self.unknown)(batch)
        assert result.ids.tolist() == as_remap.ids.tolist()
        assert result.offsets.tolist() == as_remap.offsets.tolist()
        assert result.weights.tolist() == as_remap.weights.tolist()
        assert self.vocabulary.known_mask(batch).tolist() == [id in known for id in ids]

    def prepare(self):
        most = 2 * self.capacity if self.random.random() < 0.1 else self.capacity // 8 + 2
        parts = [self.ids(most) for _ in range(self.random.integers(1, 4))]
        counted = (self.random.random(len(parts)) < 0.8).tolist()
        batches = [ek.Batch.from_lists({"k": [ids[:2], ids[2:]]}) for ids in parts]
        batches = [batch.replace(weights=self.random.random(len(batch.ids))) for batch in batches]
        self.now += int(self.random.integers(*self.steps))
        admissions = self.vocabulary.__entries__.admissions
        before = {name: array.tobytes() for name, array in admissions.arrays().items()}
        plan = admissions.plan(batches, self.now, counted)
        admitted = self.model.see(parts, counted, self.now, plan.new_rows.tolist())
        assert plan.new_ids.tolist() == bits_of(admitted).tolist()
        action = admissions.stage(plan, raw_ids(admitted, "ids") if self.text and admitted else None)
        assert before == {name: array.tobytes() for name, array in admissions.arrays().items()}
        action()
        assert plan.unknown == [sum(id not in self.model.rows for id in ids) for ids in parts]
        for result, batch, ids in zip(plan.batches, batches, parts, strict=True):
            self.expect_rows(result, batch, ids)
            self.expect_rows(self.kernel(batch), batch, ids)

    def expire(self):
        admissions, before = self.vocabulary.__entries__.admissions, self.now - int(self.random.integers(40))
        old = [id for id, (time, _) in self.model.seen.items() if time < before]
        rows = admissions.seen_before(before)
        assert rows.tolist() == sorted(self.model.rows[id] for id in old)
        admissions.stage_free(rows)()
        for id in old:
            self.model.free(id)

    def forget(self):
        entries, ids = self.vocabulary.__entries__, self.ids(4)
        rows = entries.rows_of(bits_of(ids))
        entries.admissions.stage_free(rows[rows >= 0], bits_of(ids))()
        for id in ids:
            del self.model.counts[id]
            if id in self.model.rows:
                self.model.free(id)

    def rotate(self):
        """Change the entries directly, so that some ids move to each other's rows."""
        entries, model = self.vocabulary.__entries__, self.model
        if len(ids := list(model.rows)[:3]) > 1:
            rows = [model.rows[id] for id in ids]
            entries.stage(entries.read(rows)._replace(rows=np.roll(rows, 1)))()
            model.calls += 1
            for id, row in zip(ids, np.roll(rows, 1).tolist(), strict=True):
                model.rows[id], model.seen[id] = row, (model.latest, model.calls)

    def resume(self):
        old = self.vocabulary
        self.vocabulary = copy.deepcopy(old) if self.random.random() < 0.5 else pickle.loads(pickle.dumps(old))
        self.kernel = Vocabulary.merged([self.vocabulary])
        for name, array in self.vocabulary.__entries__.admissions.arrays().items():
            array[...] = old.__entries__.admissions.arrays()[name]

    def publish(self):
        entries, served = self.vocabulary.__entries__, self.server.__entries__
        if self.random.random() < 0.5:
            served.stage(entries.read(self.random.permutation(self.capacity)))()
        else:
            served.stage(Change.freeing([0]))()
            served.stage_restore(entries.snapshot())()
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
