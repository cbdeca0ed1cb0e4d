"""The flags that the commands which read samples share."""

import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

from ..engine import Engine
from ..readers.options import Options
from ..search.queries import METRICS
from ..storage.model import load


def repeated(group: Any, flag: str, metavar: str, help: str, **more: Any) -> None:
    group.add_argument(flag, action="append", default=[], metavar=metavar, help=help, **more)


def add_allow_unknown(parser: ArgumentParser) -> None:
    repeated(parser, "--allow-unknown", "COLUMN", "its ids may all be new, or resemble known ones", nargs="?")


def add_arguments(parser: ArgumentParser, output_help: str) -> None:
    """MODEL, INPUT and OUTPUT, and the flags of a command that streams the one into the other."""
    parser.add_argument("model")
    parser.add_argument("input", help="a Parquet, CSV or TSV file with a column for each key, or a folder of them")
    parser.add_argument("output", help=output_help)
    repeated(parser, "--keep", "COLUMN", "copy this column to the output")
    repeated(parser, "--weights", "KEY=COLUMN", "weights for a key's ids")
    add_allow_unknown(parser)
    parser.add_argument("--force", action="store_true", help="replace a .parquet file that is not an earlier output")
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="default: 8192, or fewer for a wide model")
    parser.add_argument("--bad-ids", choices=["raise", "skip"], default="raise")
    parser.add_argument("--backend", default="cpu")
    add_reading_arguments(parser)


def add_reading_arguments(parser: ArgumentParser) -> None:
    repeated(parser, "--column", "KEY=NAME", "the input's name for a key, or for a column that another flag names")
    parser.add_argument("--threads", type=int)

    cells = parser.add_argument_group("CSV and partition columns")
    repeated(
        cells, "--list", "COLUMN=FORM", "cells are lists: json, postgres, spark, python, numpy, or their separator"
    )
    repeated(cells, "--type", "COLUMN=KIND", "id, text or number; default: the model's, or what the cells hold")
    repeated(cells, "--null", "[COLUMN=]TEXT", "text that marks a missing value; default: \\N", nargs="?", const="\\N")
    cells.add_argument("--decimal-comma", action="store_true", help="4,5 is 4.5, and 1.299 is 1299")
    cells.add_argument("--decimal-point", action="store_true", help="1.299 is below 2, even between semicolons")

    files = parser.add_argument_group("CSV files")
    files.add_argument("--separator", metavar="TEXT", help="between columns, such as :: or tab; default: the header's")
    files.add_argument("--names", metavar="A,B,C", help="the names of all columns, for a file without a header")
    files.add_argument("--row-names", action="store_true", help="rows start with a cell that the header lacks, as in R")
    files.add_argument("--empty-rows", choices=["skip", "keep"], help="for empty rows before the last row")
    files.add_argument("--encoding", help="default: UTF-8, or what a byte-order mark says")
    files.add_argument("--no-quotes", action="store_true", help="quotes are part of the text")
    files.add_argument("--backslash-quotes", action="store_true", help='within quotes, \\" is a quote, as in Spark')
    files.add_argument(
        "--backslash-escapes", action="store_true", help="a backslash escapes anywhere, as in PostgreSQL's text format"
    )


def add_search_arguments(group: Any) -> None:
    repeated(group, "--query", "FEATURE", "its vector is the query; several are summed. An ALS model needs none")
    group.add_argument("--items", metavar="FEATURE", help="with --query: its table is searched, and its ids returned")
    group.add_argument("--metric", choices=METRICS, default="dot")


def _advice(option: str, value: str | bool) -> str:
    """How the command line spells an option of the readers."""
    if option == "encoding":
        return "pass its --encoding"
    flag = f"--{option.replace('_', '-')}"
    return f"pass {flag}" if value is True else f"pass {flag} {shlex.quote(str(value))}"


def names_in(flag: str | None) -> list[str] | None:
    return None if flag is None else [name.strip() for name in flag.split(",")]


def reading_options(arguments: Namespace) -> Options:
    given = {field.name: getattr(arguments, field.name) for field in fields(Options) if field.name != "advice"}
    given["names"] = names_in(arguments.names)
    return Options(_advice, **given)


def load_model(arguments: Namespace) -> Engine:
    return load(arguments.model, bad_ids=arguments.bad_ids, backend=arguments.backend, threads=arguments.threads)
