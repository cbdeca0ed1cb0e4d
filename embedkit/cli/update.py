"""`embedkit update`."""

import fcntl
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from .._system.text import printable
from ..containers.overwriting import DELTA, kind_at
from ..engine.engine import model_of
from ..models import ALS, FactorizationMachine, load
from ..plugins.members import kinds_of_keys
from ..readers.id_files import read_ids
from ..storage.delta_folder import finished_files_in, next_delta_in, version_after
from . import inputs
from .common import Report
from .frames import CATALOGUES, LOG, Frames, add_catalogue_arguments


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a file that train wrote; it is replaced in one step")
    parser.add_argument("log", nargs="?", help="new rows, with the columns that it was trained on")
    add_catalogue_arguments(parser)
    parser.add_argument("--forget", metavar="FILE", help="the ids of users to erase, one on each line")
    parser.add_argument("--deltas", metavar="FOLDER", help="also write the change here, for servers to follow")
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


def _update_als(model: ALS, arguments: Namespace) -> tuple[dict[str, int], list[str]]:
    fitted = model.__fitted__()
    names, kinds = fitted.names, kinds_of_keys(model.engine.features)
    required = {LOG: list(filter(None, names))}
    for side, key in {"user": names.user, "item": names.item}.items():
        required[f"{side}s"] = [key, *(name for feature in fitted.side_features[side] for name in feature.keys)]
    frames = Frames(arguments, required)
    tables = frames.read(kinds | ({names.weight: "number"} if names.weight else {}))
    leavers = [] if arguments.forget is None else read_ids(arguments.forget, names.user, kinds[names.user] == "id")
    with frames.placing_errors():
        model.partial_fit(**tables)
    counts = {f"{role}_rows": len(table) for role, table in tables.items()}
    return counts | ({} if arguments.forget is None else {"forgotten": model.forget(leavers)}), frames.notes


def _update_fm(model: FactorizationMachine, arguments: Namespace) -> tuple[dict[str, int], list[str]]:
    if any(getattr(arguments, flag) for flag in (*CATALOGUES, "forget")):
        raise ValueError("--users, --items and --forget are for an ALS model, but this is a factorization machine")
    fitted = model.__fitted__()
    label, weight = fitted.description["label"], fitted.description["weight"]
    frames = Frames(arguments, {LOG: [label, *filter(None, [weight]), *fitted.keys]})
    tables = frames.read(kinds_of_keys(model.engine.features) | ({weight: "number"} if weight else {}), label=label)
    if LOG in tables:
        with frames.placing_errors():
            model.partial_fit(tables[LOG])
    return {"log_rows": len(tables.get(LOG, ()))}, frames.notes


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
            model.save_delta(delta := next_delta_in(folder), since)
        if recovered or model.version != since:
            model.save(path)
    done = ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items()) or "nothing new"
    lines = [f"{printable(path)} is at version {model.version} ({done})"]
    lines += [f"It first took {recovered} deltas that an interrupted update had left"] * bool(recovered)
    lines += [*([] if delta is None else [f"Wrote {printable(delta)}"]), *(f"Note: {printable(its)}" for its in notes)]
    data = {"since": since, "version": model.version, "delta": delta, "recovered": recovered, **counts, "notes": notes}
    return Report(data, "\n".join(lines))
