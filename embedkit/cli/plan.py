"""`embedkit plan`."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from .. import sharding
from .._checks import require
from .._checks.errors import blaming
from .._system.text import parse_bytes, read_text, show_bytes
from ..containers.container import Container
from ..storage.reader import ModelFile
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


def _new_plan(arguments: Namespace) -> tuple[sharding.Plan, int]:
    """A plan, and the bytes of vocabularies that it leaves room for."""
    if arguments.workers is None or arguments.memory is None:
        raise ValueError("planning for a model needs --workers and --memory")
    with blaming(arguments.file):
        model = ModelFile(Container(arguments.file))
        vocabularies = sum(model.bytes_of(model.manifest["processors"][index]) for index in model.vocabularies)
    specs, memory = model.specs, parse_bytes(arguments.memory, "--memory")
    if vocabularies > memory:
        raise ValueError(
            f"the vocabularies alone take {show_bytes(vocabularies)}, and a worker has {show_bytes(memory)}"
        )
    for name, traffic in assignments(arguments.ids_per_sample, "--ids-per-sample").items():
        with blaming(f"--ids-per-sample {name}"):
            specs[name] = replace(specs[require.choice(name, specs, "the table")], ids_per_sample=float(traffic))
    count = require.whole_number(arguments.workers, "--workers", 1)
    # Processors run where the engine is called, which is taken to be the first worker.
    workers = [
        sharding.Worker(f"worker{i}", memory - (0 if i else vocabularies), disk=arguments.disk) for i in range(count)
    ]
    result = sharding.plan(specs.values(), workers, batch_size=arguments.batch_size, strategies=arguments.strategy)
    return result, vocabularies


def plan(arguments: Namespace) -> Report:
    """Show how a model's tables would be split over equal workers."""
    vocabularies = 0
    if not arguments.file.lower().endswith(".json"):
        result, vocabularies = _new_plan(arguments)
    elif arguments.workers is not None or arguments.memory is not None:
        raise ValueError(f"{arguments.file} already is a plan; pass the model to plan for other workers")
    else:
        with blaming(arguments.file):
            result = sharding.Plan.from_json(read_text(arguments.file))
    if not vocabularies:
        return Report(json.loads(result.to_json()), str(result))
    note = f"Vocabularies take {show_bytes(vocabularies)} where the engine is called; that is set aside on worker0."
    return Report(json.loads(result.to_json()) | {"vocabulary_bytes": vocabularies}, f"{result}\n\n{note}")
