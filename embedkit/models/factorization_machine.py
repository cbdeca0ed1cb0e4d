"""`FactorizationMachine`, the ready model that ranks."""

from collections.abc import Iterable, Mapping
from operator import length_hint
from typing import Any, NamedTuple, Self

import numpy as np

from .._checks import require
from .._checks.coerce import Array
from .._peers import peers_of
from .._system.files import StrPath
from .._system.progress import progress as progress_bar
from ..batch import Batch
from ..engine import Engine
from ..engine.engine import model_of
from ..plugins.optimizing import require_optimizer
from ..plugins.protocols import Backend, Optimizer
from ..training import Trainer
from .base import ReadyModel, adopted, description_of
from .columns import Chains, columns_of, holds_booleans, indexable
from .fm_fitting import PREDICTED_AT_ONCE, Clicks, Fit, logits_of, one_more_pass, probabilities_of


class Fitted(NamedTuple):
    engine: Engine
    trainer: Trainer | None
    description: dict[str, Any]

    @classmethod
    def of(cls, engine: Engine, trainer: Trainer | None = None) -> "Fitted":
        return cls(adopted(engine), trainer, description_of(engine))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted.of, (self.engine, self.trainer)

    def __str__(self) -> str:
        return f"{len(self.engine.features) - 1} features"

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for feature in self.engine.features for key in feature.keys))


class FactorizationMachine(ReadyModel):
    """Learns the chance of a click from a bias, a weight for each value, and a dot product for each pair of features.

    Args:
        dim: The number of factors for each value.
        optimizer: Any that `Trainer` takes. By default it is rowwise Adagrad, at a rate that validation chooses.
        epochs: The number of passes; by default, as many as lower the validation loss.
        batch_size: The samples in a step, in each process.
        seed: With the same one, a fit gives the same bits at any thread count.
        threads: The most to use.
        backend: On a `DistributedBackend`, every rank calls each method, with its own part of the rows.

    Example:
        >>> clicks = {"city": ["Oslo", "Rome"] * 50, "label": [1, 0] * 50}
        >>> model = ek.models.FactorizationMachine().fit(clicks)
        >>> (model.predict({"city": ["Oslo", "Rome"]}) > 0.5).tolist()
        [True, False]
    """

    def __init__(
        self,
        dim: int = 16,
        *,
        optimizer: Optimizer | None = None,
        epochs: int | None = None,
        batch_size: int = 256,
        seed: int = 0,
        threads: int | None = None,
        backend: str | Backend = "cpu",
    ) -> None:
        wanted = {
            "dim": require.whole_number(dim, "dim", 1),
            "optimizer": None if optimizer is None else require_optimizer(optimizer, "optimizer"),
            "epochs": None if epochs is None else require.whole_number(epochs, "epochs", 1),
            "batch_size": require.whole_number(batch_size, "batch_size", 1),
            "seed": require.whole_number(seed, "seed"),
        }
        super().__init__(wanted, threads)
        self._options = {"backend": backend, "threads": threads}

    @classmethod
    def __of_engine__(cls, engine: Engine, settings: dict[str, Any], trainer: Trainer | None, **options: Any) -> Self:
        model = cls(**settings, optimizer=None if trainer is None else trainer.optimizer, **options)
        model._fitted = Fitted.of(engine, trainer)
        return model

    def __fitted__(self) -> Fitted:
        fitted: Fitted = self._state()
        return fitted

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's settings, with those that the fit has chosen in place of None."""
        trainer = None if self._fitted is None else self._fitted.trainer
        return super().settings | ({} if trainer is None else {"optimizer": trainer.optimizer})

    def fit(
        self,
        frame: Any,
        *,
        label: str = "label",
        features: Iterable[str] | None = None,
        weight: str | None = None,
        processors: Chains | None = None,
        validation: Any = None,
        progress: bool | None = None,
    ) -> Self:
        """Learn from a frame of clicks, in place of all that the model knew. If this raises, the model is as it was.

        Args:
            frame: A row for each sample.
            label: The name of the column of 0 and 1, -1 and 1, or booleans.
            features: The names of the columns to learn from; by default, all the others.
            weight: That of a column with a factor on each row's loss.
            processors: `{column: [processors]}`, in place of categories or quantile buckets. A tuple of columns, as for
                `Cross`, adds a feature.
            validation: A frame by which to choose the settings that are None; by default, a tenth of `frame`.
            progress: Whether to show a bar; by default, on a terminal or in a notebook if tqdm is installed.

        Raises:
            ValueError: A label is something else, the labels are all alike, or the fit has diverged.
            MemoryError: The fit would not fit in memory.
        """
        peers, frame = peers_of(self._options["backend"]), indexable(frame, "frame")[0]
        with peers.operation("fit"), progress_bar(None, " epochs", progress) as advance:
            fit = Fit(frame, label, features, weight, processors, self._wanted, self._options)
            held = None if validation is None else Clicks.of(validation, "validation", fit.keys, label, weight)
            trainer, trial = fit.trained(held, advance)
        description = {
            "kind": "fm",
            "settings": {name: self._wanted[name] for name in ("dim", "batch_size", "seed")} | {"epochs": trial.epochs},
            "validation": trial.figures,
            "label": label,
            "weight": weight,
            "usual_weight": fit.usual_weight,
            "booleans": [key for key in fit.keys if holds_booleans(frame[key])],
        }
        self._fitted = Fitted.of(adopted(trainer.engine, description), trainer)
        return self

    def partial_fit(self, frame: Any) -> Self:
        """Make one more pass, over this frame alone. New categories get rows, except on a `DistributedBackend`.

        It keeps a copy of the model meanwhile, and goes back to that if it raises. On a `DistributedBackend` it cannot.

        Raises:
            ValueError: As for `fit`, or the model was saved with a `format`, and so without its optimizer's state.
        """
        fitted = self.__fitted__()
        if fitted.trainer is None:
            raise ValueError(
                "this model lacks its optimizer's state, so it only answers and takes deltas; "
                "save it without a format, and load it without mmap"
            )
        with model_of(fitted.engine).peers.operation("partial_fit"):
            clicks = Clicks.of(frame, "frame", fitted.keys, fitted.description["label"], fitted.description["weight"])
            clicks = clicks.scaled(fitted.description["usual_weight"])
            one_more_pass(fitted.trainer, clicks, self._wanted["batch_size"], self._wanted["seed"])
        return self

    def predict(self, frame: Any, *, shared: Any = None) -> Array:
        """The float32 probability of a click for each row. A value that the model has never seen adds nothing.

        Args:
            frame: As for `Engine.lookup`.
            shared: One row with columns that count for every row of `frame`, such as the user's. It is pooled once.
        """
        fitted = self.__fitted__()
        if fitted.description["booleans"]:
            frame, shared = (_with_integers(its, fitted.keys) for its in (frame, shared))
        engine, dim = fitted.engine, self._wanted["dim"]
        if _row_count(frame) <= PREDICTED_AT_ONCE or not model_of(engine).peers.whole_tables:
            return probabilities_of(logits_of(engine.lookup(frame, shared=shared), dim, self._threads))
        # In parts, since the vectors of all the rows may not fit in memory.
        prepared = engine.prepare(frame, shared=shared)
        parts = (prepared.take(slice(at, at + PREDICTED_AT_ONCE)) for at in range(0, prepared.size, PREDICTED_AT_ONCE))
        return probabilities_of(np.concatenate([logits_of(engine.lookup(its), dim, self._threads) for its in parts]))

    def save(self, path: StrPath, *, format: str | None = None) -> None:
        """Write the whole model as one file, for `ek.models.load`, `ek.load` and the commands.

        Args:
            path: An old file there stays whole until the new one is.
            format: One to convert the tables to. The file then lacks the optimizer's state, so it only answers and
                takes deltas.
        """
        if (trainer := self.__fitted__().trainer) is None or format is not None:
            super().save(path, format=format)
        else:
            trainer.save(path)


def _row_count(frame: Any) -> int:
    """Zero for a batch, and for a frame that does not say."""
    if isinstance(frame, Batch):
        return 0
    return length_hint(next(iter(frame.values()), ()) if isinstance(frame, Mapping) else frame)


def _with_integers(frame: Any, keys: list[str]) -> Any:
    if frame is None or isinstance(frame, Batch):
        return frame
    frame, present = indexable(frame, "frame")
    return columns_of(frame, "frame", [key for key in keys if key in present])
