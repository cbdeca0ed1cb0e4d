"""Weights that decay: by position in a bag, by real timestamps, or with an id's recent popularity."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import embedkit as ek

__all__ = ["Popularity", "Recency", "TimeDecay"]

Array = NDArray[Any]


class Recency:
    """Leaves the last id of a bag as it is, and halves the weight every `half_life` ids before it.

    A `Trainer` learns the logarithm of a factor on `half_life`, so that `learned_half_life` stays positive.
    """

    pure = True
    keeps_ids = True

    def __init__(self, half_life: float, *, log_factor: Any = (0,)) -> None:
        if not 0 < half_life < float("inf"):
            raise ValueError(f"half_life must be a positive number, not {half_life!r}")
        self.half_life = float(half_life)
        self._log_factor[:] = log_factor

    @cached_property
    def _log_factor(self) -> Array:
        """Made on first use, since a pickle or a subclass may have only `half_life`."""
        return np.zeros(1, np.float32)

    @property
    def learned_half_life(self) -> float:
        return self.half_life * math.exp(self._log_factor[0])

    def _ages(self, batch: ek.Batch) -> tuple[ek.Batch, Array]:
        """The bags to weigh, and the age of each of their ids."""
        return batch, np.repeat(batch.lengths, batch.lengths) - 1 - batch.positions

    def __call__(self, batch: ek.Batch) -> ek.Batch:
        bags, ages = self._ages(batch)
        return _decayed(bags, ages / self.learned_half_life)

    @classmethod
    def merged(cls, processors: Sequence["Recency"]) -> ek.Processor:
        """One call for many features, each with a half-life of its own."""
        if len({id(processor) for processor in processors}) == 1:
            return processors[0]
        return _ManyRecencies(processors)

    def parameters(self) -> dict[str, Array]:
        return {"log_factor": self._log_factor}

    def backward(self, batch: ek.Batch, grad: Array) -> tuple[Array | None, dict[str, Array]]:
        bags, ages = self._ages(batch)
        halvings = ages / self.learned_half_life
        through_decay = grad * np.exp2(-halvings)
        own = math.log(2) * np.sum(through_decay * halvings * (1 if bags.weights is None else bags.weights))
        # Only the first key's weights affect the result, so those of the other keys get zeros.
        given = None if batch.weights is None else np.pad(through_decay, (0, len(batch.ids) - len(grad)))
        return given, {"log_factor": np.array([own])}

    def _learned(self) -> dict[str, Array]:
        return {"log_factor": self._log_factor} if self._log_factor[0] else {}

    def state(self) -> ek.ProcessorState:
        return ek.ProcessorState("recency", {"half_life": self.half_life}, self._learned())


def _decayed(bags: ek.Batch, halvings: Array) -> ek.Batch:
    decay = np.exp2(-halvings)
    return bags.replace(weights=decay if bags.weights is None else decay * bags.weights)


class _ManyRecencies:
    def __init__(self, processors: Sequence[Recency]) -> None:
        self._processors = processors
        self._log_factors = [processor.parameters()["log_factor"] for processor in processors]
        self._known: tuple[object, Array] = None, np.empty(0)

    def _half_lives(self) -> Array:
        """They are worked out again only after a change, since that takes longer than a small request."""
        settings = b"".join(self._log_factors), [processor.half_life for processor in self._processors]  # type: ignore[arg-type]
        known = self._known
        if known[0] != settings:
            known = self._known = settings, np.array([processor.learned_half_life for processor in self._processors])
        return known[1]

    def __call__(self, batch: ek.Batch) -> ek.Batch:
        lengths = batch.lengths
        half_lives = self._half_lives().repeat(batch.size).repeat(lengths)
        return _decayed(batch, (lengths.repeat(lengths) - 1 - batch.positions) / half_lives)


class TimeDecay(Recency):
    """Halves a weight every `half_life` seconds before the newest time in its bag.

    It comes first in a feature with `key=(ids, times)`, where times are Unix seconds, one for each id. With a
    third key that has one time for each sample, ages count from that instead, and a later time has age 0.
    A processor that learns must end its chain, and a `Remap` often follows this one, so it learns only with `learn`.
    """

    combines_keys = True
    takes_kinds = ("id", "text", "number")  # numbers are for times with fractions of a second
    keeps_ids = False  # it would say of every key what holds only for the first

    def __init__(self, half_life: float, *, learn: bool = False, log_factor: Any = (0,)) -> None:
        super().__init__(half_life, log_factor=log_factor)
        self.learn = bool(learn)

    def _ages(self, batch: ek.Batch) -> tuple[ek.Batch, Array]:
        if len(batch.keys) not in (2, 3):
            raise ValueError(f"it takes the keys (ids, times) or (ids, times, now), not {batch.keys}")
        bags, lengths = _as_ids(batch[batch.keys[0]]), batch[batch.keys[0]].lengths.astype(np.int64)
        times = _seconds(batch, batch.keys[1], lengths)
        if len(batch.keys) == 3:
            now = np.repeat(_seconds(batch, batch.keys[2], np.ones_like(lengths)), lengths)
        else:
            newest = np.maximum.reduceat(times, bags.offsets[:-1][lengths > 0].astype(np.int64))
            now = np.repeat(newest, lengths[lengths > 0])
        if times.dtype.kind == "f" or now.dtype.kind == "f":
            return bags, np.maximum(now - times, 0)
        # Subtracted as integers, since a float32 has steps of two minutes here. Unsigned, so that nothing overflows.
        return bags, (now.view(np.uint64) - np.minimum(times, now).view(np.uint64)).astype(np.float64)

    def parameters(self) -> dict[str, Array]:
        return super().parameters() if self.learn else {}

    def state(self) -> ek.ProcessorState:
        return ek.ProcessorState("time_decay", {"half_life": self.half_life, "learn": self.learn}, self._learned())


def _as_ids(bags: ek.Batch) -> ek.Batch:
    """pandas turns a column of integer ids into floats once one is missing."""
    if bags.kinds[bags.keys[0]] != "number":
        return bags
    if (wrong := ~((np.abs(bags.numbers) < 2**53) & (bags.numbers == np.floor(bags.numbers)))).any():
        raise ValueError(f"{bags.keys[0]!r} holds {bags.numbers[wrong.argmax()]}, which is no exact id")
    return bags.replace(ids=bags.numbers.astype(np.int64))


def _seconds(batch: ek.Batch, key: str, lengths: Array) -> Array:
    times = batch[key]
    if len(times.ids) and times.kinds[key] == "text":
        raise TypeError(f"{key!r} must hold Unix seconds or timestamps, not text")
    if (wrong := times.lengths != lengths).any():
        sample = wrong.argmax()
        raise ValueError(f"sample {sample} has {times.lengths[sample]} times in {key!r}, and needs {lengths[sample]}")
    return times.numbers if times.kinds[key] == "number" else times.ids.astype(np.int64)


class Popularity:
    """Weighs an id by `(1 + its recent count) ** -power`, so that what everyone has says less about a user.

    `Trainer.prepare` shows it each batch. Counts halve every `half_life` ids, and are kept in a count-min sketch of
    fixed size, which can only overestimate them. Model files and deltas carry the sketch, so servers weigh alike.
    """

    pure = True  # between two calls of `observe`
    keeps_ids = True
    _MULTIPLIERS = np.array([[0x9E3779B97F4A7C15], [0xC2B2AE3D27D4EB4F]], np.uint64)

    def __init__(self, half_life: float = 1e6, *, power: float = 0.5, width: int = 2**15, counts: Any = None) -> None:
        if not (0 < half_life < math.inf and 0 <= power < math.inf and 0 < width <= 2**32):
            raise ValueError(f"half_life, power and width must be positive, not {half_life}, {power} and {width}")
        self.half_life, self.power, self.width = float(half_life), float(power), int(width)
        self.counts = np.zeros((len(self._MULTIPLIERS), self.width))
        self.counts[:] = 0 if counts is None else counts

    def _cells(self, batch: ek.Batch) -> Array:
        """For each row of the sketch, the column of each id."""
        mixed = batch.ids.astype(np.int64).view(np.uint64) * self._MULTIPLIERS >> np.uint64(32)
        return (mixed * np.uint64(self.width) >> np.uint64(32)).astype(np.intp)

    def observe(self, batch: ek.Batch) -> None:
        self.counts *= 0.5 ** (len(batch.ids) / self.half_life)
        for counts, cells in zip(self.counts, self._cells(batch), strict=True):
            np.add.at(counts, cells, 1)

    def __call__(self, batch: ek.Batch) -> ek.Batch:
        weights = (1 + np.take_along_axis(self.counts, self._cells(batch), 1).min(axis=0)) ** -self.power
        return batch.replace(weights=weights if batch.weights is None else weights * batch.weights)

    def state(self) -> ek.ProcessorState:
        options = {"half_life": self.half_life, "power": self.power, "width": self.width}
        return ek.ProcessorState("popularity", options, {"counts": self.counts})


@ek.hookimpl
def embedkit_processors() -> dict[str, Callable[..., ek.Processor]]:
    return {"recency": Recency, "time_decay": TimeDecay, "popularity": Popularity}
