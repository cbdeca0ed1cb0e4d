"""`embedkit plan`."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from .. import sharding
from .._checks import require
from .._checks.errors import blaming
from ..storage.container import Container
from ..storage.reader import ModelFile
from ..text import read_text
from .common import Report, assignments


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="a model to plan for, or a .json plan to show")
    parser.add_argument("--workers", type=int, metavar="COUNT")
    parser.add_argument("--memory", metavar="SIZE", help="of each worker, such as 10GiB")
    parser.add_argument("--disk", metavar="SIZE", default="0", help="of each worker, for cached tables")
    parser.add_argument("--batch-size", type=int, default=512, metavar="ROWS")
    parser.add_argument("--strategy", action="append", metavar="NAME", help="use only these; may be repeated")
    parser.add_argument(
        "--ids-per-sample", action="append", default=[], metavar="TABLE=COUNT", help="expected traffic; default 1"
    )


def _new_plan(arguments: Namespace) -> sharding.Plan:
    if arguments.workers is None or arguments.memory is None:
        raise ValueError("planning for a model needs --workers and --memory")
    with blaming(arguments.file):
        specs = ModelFile(Container(arguments.file)).specs
    for name, traffic in assignments(arguments.ids_per_sample, "--ids-per-sample").items():
        with blaming(f"--ids-per-sample {name}"):
            specs[name] = replace(specs[require.choice(name, specs, "the table")], ids_per_sample=float(traffic))
    count = require.whole_number(arguments.workers, "--workers", 1)
    return sharding.plan(
        specs.values(),
        [sharding.Worker(f"worker{i}", arguments.memory, disk=arguments.disk) for i in range(count)],
        batch_size=arguments.batch_size,
        strategies=arguments.strategy,
    )


def plan(arguments: Namespace) -> Report:
    """Show how a model's tables would be split over equal workers."""
    if not arguments.file.lower().endswith(".json"):
        result = _new_plan(arguments)
    elif arguments.workers is not None or arguments.memory is not None:
        raise ValueError(f"{arguments.file} already is a plan; pass the model to plan for other workers")
    else:
        with blaming(arguments.file):
            result = sharding.Plan.from_json(read_text(arguments.file))
    return Report(json.loads(result.to_json()), str(result))
