"""Tables and columns that any library exports through Arrow's C data interface.

The interface gives no sizes of buffers. So every offset, index and length is checked against the length of the array
that it points into, and text against its array's last offset.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport strtoll
from libc.string cimport memcmp, memcpy, memset, strchr
from numpy cimport ndarray

from .._native.runtime.abi cimport index_type, u16_at, u32_at, u64_at
from .._native.runtime.arrays cimport data_of, new_vector
from .arrow_abi cimport ArrowArray, ArrowArrayStream, ArrowSchema
from .xxh64 cimport SEED, xxh64

from .._checks import extensions

cnp.import_array()

include "arrow_types.pxi"
include "arrow_cursor.pxi"
include "arrow_values.pxi"


@cython.final
@cython.internal
cdef class Chunk:
    """Owns one exported array. Every view of its buffers refers to this, so it is released after the last of them."""

    cdef ArrowArray array

    def __dealloc__(self):
        if self.array.release != NULL:
            self.array.release(&self.array)


cdef int check_stream(ArrowArrayStream* stream, int code) except -1:
    if code == 0:
        return 0
    cdef const char* message = stream.get_last_error(stream)
    cause = f"error {code}" if message == NULL else message.decode("utf-8", "replace")
    raise ValueError(f"the Arrow stream failed: {cause:.400}")


@cython.final
@cython.internal
cdef class Export:
    """Owns a schema and all the chunks that follow it. A stream can be read only once, so it is read here."""

    cdef ArrowSchema schema
    cdef list chunks

    def __cinit__(self, source):
        self.chunks = []
        if hasattr(source, "__arrow_c_array__"):
            self.take_array(source.__arrow_c_array__(None))
        else:
            self.take_stream(source.__arrow_c_stream__(None))

    def __dealloc__(self):
        if self.schema.release != NULL:
            self.schema.release(&self.schema)

    cdef int take_array(self, capsules) except -1:
        schema_capsule, array_capsule = capsules
        cdef ArrowSchema* schema = <ArrowSchema*>PyCapsule_GetPointer(schema_capsule, "arrow_schema")
        cdef ArrowArray* array = <ArrowArray*>PyCapsule_GetPointer(array_capsule, "arrow_array")
        cdef Chunk chunk = Chunk.__new__(Chunk)
        if schema.release == NULL or array.release == NULL:
            raise ValueError("this Arrow array has already been consumed")
        self.schema, chunk.array = schema[0], array[0]
        schema.release, array.release = NULL, NULL
        self.chunks.append(chunk)
        return 0

    cdef int take_stream(self, capsule) except -1:
        """The capsule releases the stream. A producer may need the GIL on threads of its own."""
        cdef ArrowArrayStream* stream = <ArrowArrayStream*>PyCapsule_GetPointer(capsule, "arrow_array_stream")
        cdef Chunk chunk
        cdef int code
        if stream.release == NULL:
            raise ValueError("this Arrow stream has already been consumed")
        check_stream(stream, stream.get_schema(stream, &self.schema))
        while True:
            chunk = Chunk.__new__(Chunk)
            with nogil:
                code = stream.get_next(stream, &chunk.array)
            check_stream(stream, code)
            if chunk.array.release == NULL:
                return 0
            self.chunks.append(chunk)


@cython.final
@cython.no_gc
cdef class ArrowColumn:
    """A column with one value, a list of values or a null for each sample."""

    cdef Export export
    cdef int64_t field  # its place in a table, or -1 if it is all that was exported
    cdef list known_parts

    def __init__(self, source):
        self.export, self.field = Export(source), -1

    cdef Cursor samples_in(self, Chunk chunk):
        cdef Cursor cursor = Cursor.__new__(Cursor)
        cursor.chunk, cursor.count = chunk, chunk.array.length
        cursor.enter(&self.export.schema, &chunk.array)
        if self.field >= 0:
            cursor.enter_child(self.field)
        return cursor

    def parts(self):
        """For each chunk: (values, offsets, nulls, format).

        `offsets` is None if each sample has one value. `nulls` is None, or marks the zeros that stand in for nulls
        inside lists. `format` is None for plain numbers, "text" for hashes of text, and otherwise Arrow's.
        """
        cdef Cursor cursor
        if self.known_parts is not None:
            return self.known_parts
        check_type(&self.export.schema if self.field < 0 else self.export.schema.children[self.field], False)
        parts = []
        for chunk in self.export.chunks:
            cursor = self.samples_in(<Chunk>chunk)
            offsets = cursor.open_bags()
            nulls = cursor.null_mask() if cursor.has_nulls else None
            parts.append((values_at(cursor), offsets, nulls, rare_format(cursor.schema.format)))
        self.known_parts = parts
        return parts

    def null_rows(self):
        """For each chunk, which samples are null. `parts` has been called."""
        return [self.samples_in(<Chunk>chunk).null_mask() for chunk in self.export.chunks]

    def texts(self):
        """For each chunk, the bytes and the lengths of the texts that are not null, and whether they are binary."""
        cdef Cursor cursor
        parts = []
        for chunk in self.export.chunks:
            cursor = self.samples_in(<Chunk>chunk)
            cursor.open_bags()
            cursor.drop_nulls()
            if cursor.count:
                parts.append((*packed_texts_at(cursor), is_binary(cursor.schema.format)))
        return parts


@cython.final
cdef class ArrowTable:
    """A table whose columns are looked at only when they are read, since the others may be of any type."""

    cdef Export export
    cdef readonly tuple names

    def __init__(self, source):
        self.export = Export(source)
        cdef const ArrowSchema* schema = &self.export.schema
        if not starts_with(schema.format, "+s"):
            raise TypeError(f"expected an Arrow table or a data frame, not one column in a {type(source).__name__}")
        self.names = tuple([name_of(field_of(schema, field)) for field in range(schema.n_children)])

    cdef ArrowColumn column(self, Py_ssize_t field):
        cdef ArrowColumn column = ArrowColumn.__new__(ArrowColumn)
        if not 0 <= field < len(self.names):
            raise IndexError(f"there is no column {field} among {len(self.names)}")
        column.export, column.field = self.export, field
        return column

    def take(self, keys, fields):
        return [self.column(field) for field in fields]

    def __getitem__(self, name):
        return self.column(self.names.index(name))
