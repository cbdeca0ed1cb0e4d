"""`embedkit update`."""

import fcntl
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._system.text import printable
from ..batch import Batch
from ..containers.overwriting import DELTA, kind_at
from ..engine.engine import model_of
from ..engine.feature import Feature
from ..models import ALS, FactorizationMachine, load
from ..models.least_squares import SIDES
from ..plugins.members import kinds_of_keys, known_ids
from ..readers.id_files import read_ids
from ..storage.delta_folder import finished_files_in, next_delta_in, version_after
from . import inputs
from .common import Report
from .frames import CATALOGUES, LOG, Frames, add_catalogue_arguments, booleans_of


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a file that train wrote; it is replaced in one step")
    parser.add_argument("log", nargs="?", help="new rows, with the columns that it was trained on")
    add_catalogue_arguments(parser)
    parser.add_argument("--forget", metavar="FILE", help="the ids of users to erase, one on each line")
    parser.add_argument("--deltas", metavar="FOLDER", help="also write the change here, for servers to follow")
    inputs.add_allow_unknown(parser)
    inputs.add_reading_arguments(parser)


@contextmanager
def _alone_in_the_folder_of(path: str) -> Iterator[None]:
    """Of two updates at once, one would be lost. The lock is on the folder, since the file is replaced."""
    descriptor = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _catch_up(model: ALS | FactorizationMachine, folder: str) -> int:
    """Apply this model's deltas that its file lacks, as after a kill between the writing of the two."""
    applied = 0
    for path in finished_files_in(folder):
        if kind_at(path) == DELTA:
            own, its = model_of(model.engine).version.settle(), version_after(path)
            if its.is_related_to(own) and not own.includes(str(its)):
                applied += model.apply(path)
    return applied


def _are_users(user: Feature, ids: list[str]) -> Array:
    return known_ids(user.processors[0], Batch.from_lists({"user": ids}))


def _leavers(model: ALS, path: str) -> list[Any]:
    """An erasure that missed its user because of quotes or a second column would look like a success."""
    (user,) = model.engine.select("user").features
    ids = read_ids(path, user)
    if ids and isinstance(ids[0], str):
        for text in compress(ids, ~_are_users(user, ids)):
            if _are_users(user, re.split(r"[,;|\t\"']\s*", text)).any():
                raise ValueError(f"{path}: {shown(text)} is no user, but holds one; put one bare id on each line")
    return ids


def _checked_tables(
    arguments: Namespace, features: Mapping[str, Sequence[Feature]], more: Mapping[str, Mapping[str, str | None]]
) -> tuple[Frames, dict[str, Any]]:
    """For each role, `features` read its file, and `more` has further columns, each with its kind or None."""
    required = {role: [*(key for its in features[role] for key in its.keys), *more[role]] for role in features}
    kinds = {role: kinds_of_keys(features[role]) | {k: v for k, v in more[role].items() if v} for role in features}
    tables = (frames := Frames(arguments, required)).read(kinds)
    for role, table in tables.items():
        frames.require_known_spellings(role, table, features[role], unless=arguments.allow_unknown)
    return frames, tables


def _update_als(model: ALS, arguments: Namespace) -> tuple[dict[str, int], list[str]]:
    fitted, (user, item) = model.__fitted__(), model.engine.select(*SIDES).features
    features = {LOG: [user, item]} | {f"{its.name}s": [its, *fitted.side_features[its.name]] for its in (user, item)}
    more = {f"{side}s": booleans_of(model, f"{side}.") for side in SIDES}
    more[LOG] = {fitted.names.weight: "number"} if fitted.names.weight else {}
    frames, tables = _checked_tables(arguments, features, more)
    leavers = None if arguments.forget is None else set(_leavers(model, arguments.forget))
    with frames.placing_errors():
        model.partial_fit(**tables)
    counts = {f"{role}_rows": len(table) for role, table in tables.items()}
    if leavers is not None:
        counts["forgotten"] = model.forget(leavers)
        counts["not_in_the_model"] = len(leavers) - counts["forgotten"]
    return counts, frames.notes


def _update_fm(model: FactorizationMachine, arguments: Namespace) -> tuple[dict[str, int], list[str]]:
    if any(getattr(arguments, flag) for flag in (*CATALOGUES, "forget")):
        raise ValueError("--users, --items and --forget are for an ALS model, but this is a factorization machine")
    label, weight = map(model.__fitted__().description.get, ("label", "weight"))
    more: dict[Any, str | None] = {label: None, **booleans_of(model), **({weight: "number"} if weight else {})}
    frames, tables = _checked_tables(arguments, {LOG: model.engine.features}, {LOG: more})
    if LOG in tables:
        with frames.placing_errors():
            model.partial_fit(tables[LOG])
    return {"log_rows": len(tables.get(LOG, ()))}, frames.notes


@contextmanager
def _as_private_as(path: str) -> Iterator[None]:
    """A delta holds users' histories, as the model does."""
    usual = os.umask(0o077)
    os.umask(usual | ~os.stat(path).st_mode & 0o077)
    try:
        yield
    finally:
        os.umask(usual)


def update(arguments: Namespace) -> Report:
    """Add new rows to a model that train wrote, or erase users from it."""
    if not any(getattr(arguments, flag) for flag in (LOG, *CATALOGUES, "forget", "deltas")):
        raise ValueError("there is nothing to do; pass a log, --users, --items or --forget")
    path, folder, delta = arguments.model, arguments.deltas, None
    with _alone_in_the_folder_of(path):
        model = load(path, threads=arguments.threads)
        if folder is not None:
            os.makedirs(folder, exist_ok=True)
            if os.path.samefile(folder, os.path.dirname(os.path.realpath(path))):
                raise ValueError("--deltas needs a folder of its own, without the model in it")
        recovered = 0 if folder is None else _catch_up(model, folder)
        since = model.version
        counts, notes = _update_als(model, arguments) if isinstance(model, ALS) else _update_fm(model, arguments)
        # The delta comes first: the next update can make the model from it, but could not make it from the model.
        if folder is not None and model.version != since:
            with _as_private_as(path):
                model.save_delta(delta := next_delta_in(folder), since)
        if recovered or model.version != since:
            model.save(path)
    done = ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items()) or "nothing new"
    lines = [f"{printable(path)} is at version {model.version} ({done})"]
    lines += [f"It first took {recovered} deltas that the model file lacked"] * bool(recovered)
    lines += [*([] if delta is None else [f"Wrote {printable(delta)}"]), *(f"Note: {printable(its)}" for its in notes)]
    data = {"since": since, "version": model.version, "delta": delta, "recovered": recovered, **counts, "notes": notes}
    return Report(data, "\n".join(lines))
