"""How tables and features are laid out for lookup.cu."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import embedkit as ek

FORMATS = ("float32", "float16", "bfloat16", "int8", "int4", "int2", "int8_compact")
POOLINGS = ("sum", "mean", "max")
COLUMNS = 4  # for each thread
FIELDS = (
    "table",
    "rows",
    "pitch",
    "trailer",
    "dim",
    "column",
    "first_group",
    "padding_id",
    "padded",
    "format",
    "pooling",
)
DESCRIPTOR = np.dtype([(field, np.int64) for field in FIELDS])
UPLOAD_BYTES = 1 << 24


def groups_of(spec: ek.TableSpec) -> int:
    return -(-spec.dim // COLUMNS)


def trailer_of(spec: ek.TableSpec) -> int:
    """Where a row's scale and bias begin. A GPU faults on unaligned loads, so the codes are padded."""
    codes = replace(spec, dim=groups_of(spec) * COLUMNS).code_bytes
    return codes + -codes % 4


def pitch_of(spec: ek.TableSpec) -> int:
    return trailer_of(spec) + spec.row_bytes - spec.code_bytes


def padded_chunks(table: ek.Table) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """(byte offset, bytes) for the table as the GPU holds it, without a second copy of it all."""
    spec = table.spec
    pitch, trailer = pitch_of(spec), trailer_of(spec)
    step = max(1, UPLOAD_BYTES // pitch)
    for start in range(0, spec.rows, step):
        rows = np.ascontiguousarray(table.data[start : start + step]).view(np.uint8)
        padded = np.zeros((len(rows), pitch), np.uint8)
        padded[:, : spec.code_bytes] = rows[:, : spec.code_bytes]
        padded[:, trailer:] = rows[:, spec.code_bytes :]
        yield start * pitch, padded.reshape(-1)


def describe(features: Sequence[ek.Feature], addresses: Mapping[str, int]) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Each feature's descriptor, and each column group's feature."""
    descriptors, columns = [], ek.backends.output_columns(features)
    owners: list[int] = []
    for index, feature in enumerate(features):
        spec = feature.table.spec
        fields = {
            "table": addresses[spec.name],
            "rows": spec.rows,
            "pitch": pitch_of(spec),
            "trailer": trailer_of(spec),
            "dim": spec.dim,
            "column": columns[feature.name].start,
            "first_group": len(owners),
            "padding_id": feature.padding_id or 0,
            "padded": feature.padding_id is not None,
            "format": FORMATS.index(spec.format),
            "pooling": POOLINGS.index(feature.pooling),
        }
        descriptors.append(tuple(fields[name] for name in FIELDS))
        owners += [index] * groups_of(spec)
    return np.array(descriptors, DESCRIPTOR), np.array(owners, np.int32)
