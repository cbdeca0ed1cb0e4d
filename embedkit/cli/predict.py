"""`embedkit predict`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from ..batch.arrow import pyarrow
from ..models import FactorizationMachine
from ..models.loading import of_engine
from . import inputs
from .common import Report
from .frames import booleans_of
from .job import Job, require_parquet_output
from .lookup import unknown_shares

COLUMN = "probability"


def arguments(parser: ArgumentParser) -> None:
    inputs.add_arguments(parser, f"a .parquet file with the column {COLUMN}")


def predict(arguments: Namespace) -> Report:
    """Give every row of a Parquet or CSV file, or of a folder of them, its chance of a click."""
    require_parquet_output(arguments, [COLUMN])
    model, pa = of_engine(engine := inputs.load_model(arguments), None, arguments.model), pyarrow()
    if not isinstance(model, FactorizationMachine):
        raise ValueError(f"{arguments.model} is an ALS model, which gives no probabilities; use recommend")
    job, schema = Job(arguments, engine, engine.width, {}, booleans_of(model)), pa.schema({COLUMN: pa.float32()})

    def work(columns: Any) -> Any:
        return pa.table([model.predict(job.read(columns) if arguments.weights else columns)], schema=schema)

    job.to_parquet(work, schema, schema.field(0).equals)
    stats, table = unknown_shares(engine)
    return job.report(f"{job.rows:,} probabilities", table, {"features": stats})
