"""`FactorizationMachine.fit` and `partial_fit`: from a frame of clicks to a trainer."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.drivers import factorizing
from .._peers import Peers, peers_of
from ..batch import Batch
from ..engine import Engine
from ..engine.engine import model_of
from ..engine.feature import Feature
from ..plugins.members import can_learn
from ..plugins.protocols import Optimizer
from ..processors import Constant, Remap
from ..processors.known_ids import Texts, bits_of, picked
from ..tables.random_rows import random_rows
from ..tables.table import Table
from ..training import Adagrad, RowwiseAdagrad, Trainer, click_metrics, logistic_loss
from ..training.losses import binary_labels, sample_weights
from ..training.run_arrays import all_arrays, stage_restore
from ..training.trainer import run_of
from .base import require_memory
from .columns import (
    Chains,
    Columns,
    columns_of,
    features_for,
    fresh_copies,
    indexable,
    keys_in,
    refuse_unused,
    values_in,
)
from .ids import as_batch
from .logs import numbers_in

BIAS = "(bias)"
FIRST_STD = 0.01
# Validation tries these rates of rowwise Adagrad in turn. `initial` keeps a rare value's first step from being as long
# as a frequent one's, which would learn its few labels by heart.
RATES, USUAL = (0.1, 0.05, 0.025), {"initial": 1.0, "l2": 0.003}
MOST_EPOCHS, EPOCHS_WITHOUT_VALIDATION, LEAST_GAIN = 30, 5, 1e-4
PATIENCE = 100  # steps without a gain. The factors start near zero, where they take some steps to get going
FEWEST_TO_VALIDATE, MOST_TO_VALIDATE = 1000, 200_000  # rows in all, and rows that are held out
PREDICTED_AT_ONCE = 8192
LARGEST_EXPONENT = np.float32(88)  # whose power of e is still a float32
DIVERGED_LOSS = 5  # times that of giving every sample the same probability


class Clicks(NamedTuple):
    """A frame's rows, of which `rows` are in use."""

    columns: Columns
    labels: Array
    weights: Array | None
    rows: Array

    @classmethod
    def of(cls, frame: Any, what: str, keys: Iterable[str], label: str, weight: str | None) -> "Clicks":
        columns = columns_of(frame, what, [label, *filter(None, [weight]), *keys])
        labels = binary_labels(columns[label], f"column {shown(label)}")
        if weight is None:
            return cls(columns, labels, None, np.arange(len(labels)))
        name = f"column {shown(weight)}"
        weights = sample_weights(numbers_in(columns[weight], name), len(labels), name)
        return cls(columns, labels, weights, np.flatnonzero(weights))

    def scaled(self, usual_weight: float) -> "Clicks":
        """Learning rates are for weights near 1, but people also give shares that add up to 1."""
        return self if self.weights is None else self._replace(weights=self.weights / np.float32(usual_weight))

    def totals(self, peers: Peers) -> Any:
        """The weights of the misses and of the clicks, in all processes."""
        own = np.bincount(self.labels[self.rows], None if self.weights is None else self.weights[self.rows], 2)
        return np.array(peers.gather_json("counting clicks", own.tolist()), np.float64).sum(axis=0)

    def divided(self, seed: int) -> tuple["Clicks", "Clicks"]:
        """The rows to train on and those to validate on, of which a small frame has none."""
        rows = np.random.default_rng(seed).permutation(self.rows)
        count = 0 if len(rows) < FEWEST_TO_VALIDATE else min(len(rows) // 10, MOST_TO_VALIDATE)
        return self._replace(rows=rows[count:]), self._replace(rows=np.sort(rows[:count]))


def logits_of(pooled: Array, dim: int, threads: int | None) -> Array:
    """The last column is the bias."""
    return np.asarray(factorizing.logits(pooled, dim, threads) + pooled[:, -1])


def probabilities_of(logits: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(np.minimum(-logits, LARGEST_EXPONENT))))


def _parts(rows: Array, size: int, peers: Peers) -> list[Array]:
    """The rows in parts of at most this size, and in as many parts in every process."""
    return np.array_split(rows, max(1, -(-max(peers.gather_json("counting batches", len(rows))) // size)))


class _Run:
    """A trainer with its prepared samples."""

    def __init__(self, trainer: Trainer, clicks: Clicks, batch_size: int, seed: int) -> None:
        self.trainer, self._clicks, self._batch_size = trainer, clicks, batch_size
        self._model, self._rng = model_of(trainer.engine), np.random.default_rng([seed, trainer.steps])
        self._dim, self.prepared = trainer.engine.features[0].table.dim - 1, trainer.prepare(clicks.columns)

    def epoch(self) -> float:
        """One pass in a random order. Returns the loss summed over the samples, each before its own step."""
        (_, labels, weights, rows), threads, total = self._clicks, self._model.options.threads, 0.0
        for chosen in _parts(self._rng.permutation(rows), self._batch_size, self._model.peers):
            pooled = self.trainer.engine.lookup(batch := self.prepared.take(chosen))
            try:
                with self._model.peers.operation("fit"):
                    logits = logits_of(pooled, self._dim, threads)
                    loss, slopes = logistic_loss(
                        logits, labels[chosen], weights=None if weights is None else weights[chosen]
                    )
                    (grad := factorizing.logit_gradients(pooled, self._dim, slopes, threads))[:, -1] = slopes
                self.trainer.step(batch, grad)
            except ValueError as error:
                raise ValueError(f"the fit has diverged; lower the optimizer's rate: {error}") from None
            total += loss
        return math.fsum(self._model.peers.gather_json("adding losses", total))

    def logits(self, prepared: Batch, clicks: Clicks) -> tuple[Array, Array, Array]:
        """Of these samples in all processes, with their labels and weights."""
        peers, threads, rows = self._model.peers, self._model.options.threads, clicks.rows
        pooled = (self.trainer.engine.lookup(prepared.take(its)) for its in _parts(rows, PREDICTED_AT_ONCE, peers))
        own = np.concatenate([logits_of(its, self._dim, threads) for its in pooled])
        weights = np.ones(len(rows), np.float32) if clicks.weights is None else clicks.weights[rows]
        gathered = peers.gather("judging", [own, clicks.labels[rows].view(np.uint8), weights])
        logits, labels, weights = map(np.concatenate, zip(*gathered, strict=True))
        return logits, labels, weights

    def mean_loss(self) -> float:
        logits, labels, weights = self.logits(self.prepared, self._clicks)
        return logistic_loss(logits, labels, weights=weights)[0] / float(weights.sum(dtype=np.float64))


def _loss_of_the_rate(totals: Array, rate: float) -> float:
    """That of giving every sample the same probability."""
    return float(-totals[0] * math.log1p(-rate) - totals[1] * math.log(rate))


class Trial(NamedTuple):
    loss: float
    optimizer: Optimizer
    epochs: int
    figures: dict[str, float]


class Fit:
    """The checked arguments of one fit. Every process makes the same calls, each with its own rows."""

    def __init__(
        self,
        frame: Any,
        label: str,
        features: Iterable[str] | None,
        weight: str | None,
        chains: Chains | None,
        wanted: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        self._wanted, self._options, self._peers = wanted, options, peers_of(options["backend"])
        frame, present = indexable(frame, "frame")
        names = [name for name in present if name not in (label, weight)] if features is None else features
        names = list(require.keys([names] if isinstance(names, str) else names)) if names else []
        self.keys = list(dict.fromkeys([*names, *keys_in(chains)]))
        if label in self.keys:
            raise ValueError(f"the label {shown(label)} cannot also be a feature")
        refuse_unused(chains, [names, *(key for key in chains or () if isinstance(key, tuple))])
        self._clicks = Clicks.of(frame, "frame", self.keys, label, weight)
        misses, clicks = self._clicks.totals(self._peers)
        if not (misses and clicks):
            found = "no clicks" if misses else "only clicks" if clicks else "no rows"
            raise ValueError(f"column {shown(label)} must have both classes, but has {found}")
        self.usual_weight = float(misses + clicks) / sum(
            self._peers.gather_json("counting rows", len(self._clicks.rows))
        )
        self._clicks = self._clicks.scaled(self.usual_weight)
        self._totals = self._clicks.totals(self._peers)
        self._rate = float(clicks / (misses + clicks))
        self._features = features_for(self._clicks.columns, names, chains, self._peers, "", wanted["dim"] + 1)
        if not self._features:
            raise ValueError("there is no feature with a value to learn from")
        tables = sum(feature.table.nbytes for feature in self._features) // self._peers.size
        samples = 40 * len(self._features) * len(self._clicks.labels)
        require_memory(3 * tables + samples, "lower dim, or use Hash on the widest columns")

    def _start(self, optimizer: Optimizer, clicks: Clicks) -> _Run:
        features, seed = fresh_copies(self._features, FIRST_STD, self._wanted["seed"]), self._wanted["seed"]
        first_bias = np.full((1, 1), math.log(self._rate / (1 - self._rate)), np.float32)
        bias = Feature(BIAS, Table(BIAS, first_bias), key=features[0].keys[0], processors=[Constant()])
        learns = any(can_learn(its) for feature in features for its in feature.processors)
        engine = Engine([*features, bias], **self._options)
        trainer = Trainer(engine, optimizer, processors=Adagrad(0.01) if learns else None, seed=seed)
        return _Run(trainer, clicks, self._wanted["batch_size"], seed)

    def _trial(self, optimizer: Optimizer, train: Clicks, held: Clicks, advance: Callable[[int], object]) -> Trial:
        """Train for the wanted epochs, or until more no longer lower the loss on the held-out rows."""
        run, fixed = self._start(optimizer, train), self._wanted["epochs"]
        prepared = run.prepared if held.columns is train.columns else run.trainer.engine.prepare(held.columns)
        best, best_step = Trial(math.inf, optimizer, 0, {}), 0
        for epochs in range(1, (fixed or MOST_EPOCHS) + 1):
            run.epoch()
            advance(1)
            logits, labels, weights = run.logits(prepared, held)
            loss = logistic_loss(logits, labels, weights=weights)[0]
            if fixed or loss < best.loss * (1 - LEAST_GAIN):
                figures = click_metrics(probabilities_of(logits), labels)
                best, best_step = Trial(loss, optimizer, epochs, figures), run.trainer.steps
            elif run.trainer.steps >= best_step + PATIENCE:
                break
        return best

    def _best_trial(self, validation: Clicks | None, advance: Callable[[int], object]) -> Trial | None:
        """None if there are too few rows to validate on."""
        given = self._wanted["optimizer"]
        train, held = self._clicks.divided(self._wanted["seed"]) if validation is None else (self._clicks, validation)
        if not (totals := held.totals(self._peers)).all() and validation is not None:
            raise ValueError("validation must have both classes")
        if not (totals.all() and train.totals(self._peers).all()):
            return None
        best, *others = [given] if given else [RowwiseAdagrad(rate, **USUAL) for rate in RATES]
        trial = self._trial(best, train, held, advance)
        for optimizer in others:
            if (other := self._trial(optimizer, train, held, advance)).loss >= trial.loss:
                break
            trial = other
        trial.figures["baseline_log_loss"] = _loss_of_the_rate(totals, self._rate) / float(totals.sum())
        return trial

    def trained(self, validation: Clicks | None, advance: Callable[[int], object]) -> tuple[Trainer, Trial]:
        """The trainer after its passes over all the rows, and the trial whose settings it has."""
        optimizer, epochs = self._wanted["optimizer"], self._wanted["epochs"]
        trial = None if optimizer and epochs and validation is None else self._best_trial(validation, advance)
        if trial is None:
            usual = optimizer or RowwiseAdagrad(RATES[0], **USUAL)
            trial = Trial(math.nan, usual, epochs or EPOCHS_WITHOUT_VALIDATION, {})
        run = self._start(trial.optimizer, self._clicks)
        for _ in range(trial.epochs):
            loss = run.epoch()
            advance(1)
        if loss > DIVERGED_LOSS * _loss_of_the_rate(self._totals, self._rate):
            raise ValueError("the fit has diverged: its loss is far above a constant's; lower the optimizer's rate")
        return run.trainer, trial


def _admit_new_categories(trainer: Trainer, columns: Columns, seed: int) -> None:
    for feature in trainer.engine.features:
        if isinstance(feature.key, str) and isinstance(remap := feature.processors[0], Remap):
            values = values_in(columns[feature.key], f"column {shown(feature.key)}")
            new = picked(values, np.flatnonzero(~remap.known_mask(as_batch(feature.key, values))))
            if len(bits := bits_of(new)):
                rows = random_rows(seed, feature.table.name, bits, feature.table.dim, FIRST_STD)
                trainer.assign(feature.name, new.items() if isinstance(new, Texts) else new, rows)


@contextmanager
def _restored_on_failure(trainer: Trainer) -> Iterator[None]:
    """A value that was admitted meanwhile is left with a row of zeros, which adds nothing."""
    run = run_of(trainer)
    earlier = {name: array.copy() for name, array in all_arrays(run).items()}
    try:
        yield
    except BaseException:
        run.model.change(partial(stage_restore, run, earlier))
        raise


def one_more_pass(trainer: Trainer, clicks: Clicks, batch_size: int, seed: int) -> None:
    peers = model_of(trainer.engine).peers
    trainer.engine.prepare(clicks.columns)  # refuses a column of the wrong kind
    if not max(peers.gather_json("counting rows", len(clicks.rows))):
        return
    with _restored_on_failure(trainer) if peers.whole_tables else nullcontext():
        if peers.whole_tables:
            _admit_new_categories(trainer, clicks.columns, seed)
        before = (run := _Run(trainer, clicks, batch_size, seed)).mean_loss()
        run.epoch()
        if run.mean_loss() > max(before, 2 * math.log(2)):  # the latter is twice the loss of tossing a coin
            raise ValueError(
                "the update has diverged: it raised the loss on its own rows; lower the weights or the rate"
            )
