"""Arrow streams as bodies. A few bytes of Arrow can stand for gigabytes, so a stream is measured before it is read."""

from itertools import islice
from struct import unpack_from
from typing import Any

import numpy as np

from ..batch.arrow import pyarrow
from .messages import Refusal
from .options import MOST_BODY_BYTES, MOST_IN_A_LIST

MOST_MESSAGES = 64
# The places of three fields in Arrow's Message.fbs: Message.header, DictionaryBatch.data and RecordBatch.compression.
_HEADER, _DATA, _COMPRESSION = 2, 1, 3


def _inner_table(flat: bytes, table: int, field: int) -> int:
    """Where the table is that this field of a FlatBuffers table points to, or 0 if the field is not set."""
    layout = table - unpack_from("<i", flat, table)[0]
    is_listed = 4 + 2 * field < unpack_from("<H", flat, layout)[0]
    offset = unpack_from("<H", flat, layout + 4 + 2 * field)[0] if is_listed else 0
    return int(offset and table + offset + unpack_from("<I", flat, table + offset)[0])


def _is_compressed(message: Any) -> bool:
    """pyarrow has no way to ask this, or to limit what it decompresses."""
    flat = message.metadata.to_pybytes()
    batch = _inner_table(flat, unpack_from("<I", flat)[0], _HEADER)
    if batch and message.type == "dictionary":
        batch = _inner_table(flat, batch, _DATA)
    return bool(batch and message.type != "schema" and _inner_table(flat, batch, _COMPRESSION))


def _size(array: Any) -> int:
    """The number of its values, and of the bytes of its texts where those may overlap."""
    types, kind = pyarrow().types, array.type
    if hasattr(kind, "storage_type"):
        return _size(array.storage)
    if types.is_dictionary(kind):
        return len(array) + _size(array.dictionary)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return len(array) + _size(array.values)
    if kind.num_fields:
        raise Refusal(422, f"a column of the type {kind} cannot be served; send values, or plain lists of them")
    if str(kind).endswith("_view") and len(array):
        return int(np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array))[::4].sum(dtype=np.int64))
    return len(array)


def read_stream(body: bytes) -> Any:
    pa = pyarrow()
    try:
        messages = list(islice(pa.ipc.MessageReader.open_stream(body), MOST_MESSAGES + 1))
        if len(messages) > MOST_MESSAGES or any(map(_is_compressed, messages)):
            raise Refusal(422, f"an Arrow stream must not be compressed, nor have over {MOST_MESSAGES} messages")
        (table := pa.ipc.open_stream(body).read_all()).validate()
        size = sum(_size(chunk) for column in table.columns for chunk in column.chunks)
        if table.num_rows > MOST_IN_A_LIST or size > MOST_BODY_BYTES:
            raise Refusal(413, f"an Arrow stream may have {MOST_IN_A_LIST:,} rows and {MOST_BODY_BYTES:,} values")
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise Refusal(400, f"the body is no sound Arrow stream: {error}") from None
    return table


def written_stream(batch: Any, version: str) -> bytes:
    pa, batch = pyarrow(), batch.replace_schema_metadata({"version": version})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())
