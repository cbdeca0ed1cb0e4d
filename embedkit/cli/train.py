"""`embedkit train als` and `embedkit train fm`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from .._system.text import printable, show_table
from ..containers.overwriting import CHECKPOINT, MODEL, require_replaceable
from ..models import ALS, FactorizationMachine
from ..processors import Bucketize
from . import inputs
from .common import Report
from .frames import CATALOGUES, LOG, Frames, add_catalogue_arguments


def _common_arguments(parser: ArgumentParser, dim: int) -> None:
    parser.add_argument("log", help="a Parquet, CSV or TSV file, or a folder of them")
    parser.add_argument("model", help="the file to write")
    parser.add_argument("--weight", metavar="COLUMN", help="how much each row counts")
    parser.add_argument("--dim", type=int, default=dim, help=f"the width of the vectors; default: {dim}")
    parser.add_argument("--epochs", type=int, help="default: chosen on a validation split")
    parser.add_argument("--seed", type=int, default=0)
    inputs.add_reading_arguments(parser)


def als_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--user", required=True, metavar="COLUMN", help="the users' ids")
    parser.add_argument("--item", required=True, metavar="COLUMN", help="the items' ids")
    add_catalogue_arguments(parser)
    for name in ("--regularization", "--confidence"):
        parser.add_argument(name, type=float, help="default: chosen on a validation split")
    _common_arguments(parser, 64)


def fm_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--label", required=True, metavar="COLUMN", help="0 and 1, -1 and 1, or true and false")
    inputs.repeated(parser, "--feature", "COLUMN", "learn from this column; default: all the others")
    _common_arguments(parser, 16)


def _tables(arguments: Namespace, frames: Frames, kind_of_file: str, ids: Sequence[str] = ()) -> dict[str, Any]:
    """The output is checked first, so that no fit is lost for want of a place to put it."""
    require_replaceable(arguments.model, kind_of_file)
    if os.path.isdir(arguments.model) or not os.access(os.path.dirname(os.path.realpath(arguments.model)), os.W_OK):
        raise ValueError(f"cannot write {arguments.model}: it must be a file in a folder that exists and is writable")
    tables = frames.read({LOG: {arguments.weight: "number"}} if arguments.weight else {}, ids)
    if LOG not in tables:
        raise ValueError(f"{arguments.log} has no rows")
    return tables


def _treatments(model: ALS | FactorizationMachine) -> str:
    """So that ids which were taken for numbers, or the reverse, are seen."""
    rows = [
        [its.name, f"{its.table.rows:,} {'buckets' if isinstance(its.processors[0], Bucketize) else 'distinct values'}"]
        for its in model.engine.features
        if its.table.dim > 1
    ]
    return show_table(["feature", "has"], rows)


def _saved(
    model: ALS | FactorizationMachine, path: str, figures: list[tuple[str, str, str]], notes: list[str]
) -> Report:
    """`figures` has a title, and the names of the model's and the baseline's figure in `validation`."""
    model.save(path)
    found, table = model.validation, "There are no validation figures: the log is too small, or no setting was open."
    if found:
        found = {"baseline_auc": 0.5, **found} if "auc" in found else found
        rows = [[title, f"{found[own]:.4f}", f"{found[baseline]:.4f}"] for title, own, baseline in figures]
        table = show_table(["validation", "model", "most popular" if "ndcg" in found else "constant"], rows)
    settings = {name: repr(its) if name == "optimizer" else its for name, its in model.settings.items()}
    data = {"output": path, "version": model.version, "settings": settings, "validation": found, "notes": notes}
    parts = [
        f"Wrote {printable(path)}: {model!r}",
        _treatments(model),
        table,
        *(f"Note: {printable(note)}" for note in notes),
    ]
    return Report(data, "\n\n".join(parts))


def als(arguments: Namespace) -> Report:
    """Learn which items to recommend, from a log of who had what."""
    settings = {
        name: getattr(arguments, name) for name in ("regularization", "confidence", "epochs", "seed", "threads")
    }
    model, ids = ALS(arguments.dim, **settings), [arguments.user, arguments.item]
    required = {LOG: [*ids, *filter(None, [arguments.weight])], "users": ids[:1], "items": ids[1:]}
    frames = Frames(arguments, required, with_others=CATALOGUES)
    tables = _tables(arguments, frames, MODEL, ids=ids)
    with frames.placing_errors():
        model.fit(**tables, user=arguments.user, item=arguments.item, weight=arguments.weight)
    return _saved(model, arguments.model, [("NDCG@20", "ndcg", "popular_ndcg")], frames.notes)


def fm(arguments: Namespace) -> Report:
    """Learn the chance of a click, from a log with a label and features."""
    model = FactorizationMachine(arguments.dim, epochs=arguments.epochs, seed=arguments.seed, threads=arguments.threads)
    required = {LOG: [arguments.label, *filter(None, [arguments.weight]), *arguments.feature]}
    frames = Frames(arguments, required, with_others=[] if arguments.feature else [LOG])
    log = _tables(arguments, frames, CHECKPOINT)[LOG]
    with frames.placing_errors():
        model.fit(log, label=arguments.label, features=arguments.feature or None, weight=arguments.weight)
    figures = [("AUC", "auc", "baseline_auc"), ("log loss", "log_loss", "baseline_log_loss")]
    return _saved(model, arguments.model, figures, frames.notes)
