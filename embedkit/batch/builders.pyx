"""Building a batch from lengths, from Python lists, from text and from columns."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_Check, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.exc cimport PyErr_Clear
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLong
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from cpython.unicode cimport PyUnicode_Check
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from numpy cimport ndarray

from .._native.runtime.abi cimport (
    CACHE_LINE, KIND_COUNT, NUMBERS, SIGNED_IDS, TEXT, UNSIGNED_IDS, prefetch_far, read_integer,
)
from .._native.runtime.arrays cimport as_integers, new_vector, safe_to_keep, weights_for
from .jagged cimport Jagged, Selection, as_keys, blank, view
from .xxh64 cimport SEED, xxh64

from .._checks import faults
from .._checks.brevity import shown
from .exports import ArrowColumn
from .kinds import AsNumbers, ids_or_numbers

cnp.import_array()


cdef extern from "Python.h":
    const bint FREE_THREADED "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"
    const char* utf8_or_null "PyUnicode_AsUTF8AndSize"(object text, Py_ssize_t* size)

cdef enum:  # kinds.AsNumbers
    NEVER
    IF_FLOATS
    ALWAYS

cdef enum:
    NOT_PLAIN = -1

include "texts.pxi"
include "from_columns.pxi"


def from_lengths(cls, keys, ids, lengths, weights):
    cdef tuple names = as_keys(keys)
    cdef ndarray id_array = safe_to_keep(as_integers(ids, "ids"), "ids")
    cdef ndarray length_array = as_integers(lengths, "lengths")
    if id_array.ndim != 1:
        raise ValueError(f"ids must be 1-D, not of shape {(<object>id_array).shape}")
    if length_array.ndim != 1 and not (length_array.ndim == 2 and length_array.shape[0] == len(names)):
        raise ValueError(f"lengths must be 1-D or of shape ({len(names)}, samples), not {(<object>length_array).shape}")
    cdef int64_t bag, length, total = 0, count = id_array.shape[0], bag_count = cnp.PyArray_SIZE(length_array)
    if bag_count % len(names):
        faults.reject_bag_count(bag_count, len(names), "keys")
    cdef ndarray offset_array = new_vector(bag_count + 1, cnp.NPY_INT64)
    cdef int64_t* offsets = <int64_t*>cnp.PyArray_DATA(offset_array)
    cdef const void* data = cnp.PyArray_DATA(length_array)
    cdef bint wide = cnp.PyArray_ITEMSIZE(length_array) == 8
    offsets[0] = 0
    for bag in range(bag_count):
        length = read_integer(data, bag, wide)
        if not 0 <= length <= count - total:
            faults.reject_lengths(length_array, count)
        total += length
        offsets[bag + 1] = total
    if total != count:
        faults.reject_lengths(length_array, count)
    cdef Jagged batch = blank(cls)
    batch.hold(names, id_array, offset_array, safe_to_keep(weights_for(weights, id_array), "weights"))
    return batch


cdef inline bint is_plain_sequence(value) noexcept:
    return type(value) is list or type(value) is tuple


cdef struct Filling:  # one key's values so far
    int64_t* first
    int64_t* next
    int kind
    int as_numbers
    int64_t huge_count  # of ids from 2**63 up


cdef inline void put_number(int64_t* place, double number) noexcept:
    memcpy(place, &number, 8)


cdef bint append_unusual(Filling* key, item) except -1:
    """Append anything but a small integer in a key of ids. Returns False if it does not belong in this key."""
    cdef Py_ssize_t i, size = 0
    cdef const char* text = bytes_of_text(item, &size)
    if text != NULL:
        if key.kind != TEXT and (key.kind == NUMBERS or key.next != key.first):
            return False
        key.kind, key.next[0] = TEXT, xxh64(text, size, SEED)
        return True
    if key.kind == TEXT:
        return False
    if PyFloat_Check(item):
        if key.as_numbers == NEVER or key.huge_count:
            return False
        if key.kind != NUMBERS:  # the first float turns the integers before it into numbers too
            for i in range(key.next - key.first):
                put_number(key.first + i, <double>key.first[i])
        key.kind = NUMBERS
        put_number(key.next, PyFloat_AS_DOUBLE(item))
        return True
    if type(item) is not int:
        return False
    try:
        if key.kind == NUMBERS:
            put_number(key.next, item)
        else:
            key.next[0] = <int64_t>PyLong_AsUnsignedLongLong(item)
            key.huge_count += 1
    except OverflowError:
        return False
    return True


cdef inline bint append(Filling* key, item) except -1:
    cdef int overflow = 1
    if type(item) is int and key.kind == SIGNED_IDS:
        key.next[0] = PyLong_AsLongLongAndOverflow(item, &overflow)
    if overflow and not append_unusual(key, item):
        return False
    key.next += 1
    return True


cdef int fill_key(int64_t* ids, int64_t* offsets, column, int as_numbers) except -2:
    """Append one column from `offsets[0]` on. Returns its kind, or NOT_PLAIN."""
    cdef Filling key
    cdef Py_ssize_t sample, i
    cdef PyObject* bag
    key.first = key.next = ids + offsets[0]
    key.kind, key.as_numbers, key.huge_count = NUMBERS if as_numbers == ALWAYS else SIGNED_IDS, as_numbers, 0
    for sample in range(PySequence_Fast_GET_SIZE(column)):
        bag = PySequence_Fast_ITEMS(column)[sample]
        if is_plain_sequence(<object>bag):
            for i in range(PySequence_Fast_GET_SIZE(<object>bag)):
                if not append(&key, <object>PySequence_Fast_ITEMS(<object>bag)[i]):
                    return NOT_PLAIN
        elif <object>bag is not None and not append(&key, <object>bag):
            return NOT_PLAIN
        offsets[sample + 1] = key.next - ids
    if not key.huge_count:
        return key.kind
    for i in range(key.next - key.first):
        key.huge_count -= key.first[i] < 0
    return NOT_PLAIN if key.huge_count else UNSIGNED_IDS  # with ids that really are negative, no one type holds all


cdef frozen_column(column):
    """A column whose lists are tuples, which no other thread can change."""
    if not is_plain_sequence(column):
        return column
    return tuple([tuple(bag) if type(bag) is list else bag for bag in tuple(column)])


def from_plain_lists(cls, keys, list columns not None, bytes as_numbers):
    """A batch from equally long lists of bags of ints, floats or text, or None if the columns are anything else.

    A bag is a list, a tuple, one value or None. `as_numbers` has an `AsNumbers` for each key, or is None.
    """
    cdef tuple names = as_keys(keys)
    cdef Py_ssize_t key, sample, count = 0, size = -1
    cdef PyObject* bag
    if FREE_THREADED:
        columns = [frozen_column(column) for column in columns]
    for column in columns:
        if not is_plain_sequence(column) or size not in (-1, PySequence_Fast_GET_SIZE(column)):
            return None
        size = PySequence_Fast_GET_SIZE(column)
        for sample in range(size):
            bag = PySequence_Fast_ITEMS(column)[sample]
            if is_plain_sequence(<object>bag):
                count += PySequence_Fast_GET_SIZE(<object>bag)
            else:
                count += <object>bag is not None
    cdef ndarray id_array = new_vector(count, cnp.NPY_INT64)
    cdef ndarray offset_array = new_vector(len(columns) * size + 1, cnp.NPY_INT64)
    cdef int64_t* ids = <int64_t*>cnp.PyArray_DATA(id_array)
    cdef int64_t* offsets = <int64_t*>cnp.PyArray_DATA(offset_array)
    cdef bytearray kinds = None
    cdef int kind
    offsets[0] = 0
    # No Python code runs from the count to the end of this loop, so under the GIL the lists stay as they were.
    for key in range(len(columns)):
        kind = fill_key(ids, offsets + key * size, columns[key], NEVER if as_numbers is None else as_numbers[key])
        if kind == NOT_PLAIN:
            return None
        if kind != SIGNED_IDS:
            kinds = kinds or bytearray(len(columns))
            kinds[key] = kind
    cdef Jagged batch = blank(cls)
    batch.hold(names, id_array, offset_array, None)
    return batch if kinds is None else with_kinds(batch, bytes(kinds))


cpdef Jagged with_kinds(Jagged batch, bytes kinds):
    """Give each key of a new batch its `Kind`. Keys of ids share one integer type wherever one holds them all."""
    if kinds is None:
        return batch
    if batch.selection is not None or len(kinds) != len(batch.keys) or max(kinds) >= KIND_COUNT:
        raise ValueError("a batch needs one kind for each key")
    batch.hold(batch.keys, batch.id_array.astype("int64", copy=False), batch.offset_array, batch.weight_array)
    if max(kinds) >= TEXT:
        batch.key_kinds = kinds
        return batch
    parts = {SIGNED_IDS: [], UNSIGNED_IDS: []}
    edges = batch.offset_array[::batch.size or 1].tolist()
    for kind, start, stop in zip(kinds, edges, edges[1:]):
        if start < stop:
            parts[kind].append(batch.id_array[start:stop].min() < 0)
    negative, huge = any(parts[SIGNED_IDS]), any(parts[UNSIGNED_IDS])
    if negative and huge:
        batch.key_kinds = kinds
    elif huge or not parts[SIGNED_IDS]:
        batch.hold(batch.keys, batch.id_array.view("uint64"), batch.offset_array, batch.weight_array)
    return batch
