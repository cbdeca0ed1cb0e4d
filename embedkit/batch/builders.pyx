"""Building a batch from lengths or from Python lists."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLong
from libc.stdint cimport int64_t
from numpy cimport ndarray

from .._native.runtime.abi cimport read_integer
from .._native.runtime.arrays cimport as_integers, new_vector, safe_to_keep, weights_for
from .jagged cimport Jagged, as_keys, blank

from .._checks import faults

cnp.import_array()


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


def from_plain_lists(cls, bags_by_key):
    """A batch from a dict of equally long lists of lists of ints, or None if it is anything else."""
    if type(bags_by_key) is not dict:
        return None
    cdef tuple names = as_keys(bags_by_key)
    cdef list columns = list((<dict>bags_by_key).values())
    cdef int64_t count = 0, size = -1, filled = 0, bag_count = 0
    for column in columns:
        if type(column) is not list or size not in (-1, len(<list>column)):
            return None
        size = len(<list>column)
        for bag in <list>column:
            if type(bag) is not list:
                return None
            count += len(<list>bag)
    cdef ndarray id_array = new_vector(count, cnp.NPY_INT64)
    cdef ndarray offset_array = new_vector(len(names) * size + 1, cnp.NPY_INT64)
    cdef int64_t* ids = <int64_t*>cnp.PyArray_DATA(id_array)
    cdef int64_t* offsets = <int64_t*>cnp.PyArray_DATA(offset_array)
    cdef int overflow
    cdef int64_t huge_count = 0  # of ids from 2**63 up
    offsets[0] = 0
    # No Python code has run since the count, so the lists are as they were.
    for column in columns:
        for bag in <list>column:
            for item in <list>bag:
                if type(item) is not int:
                    return None
                ids[filled] = PyLong_AsLongLongAndOverflow(item, &overflow)
                if overflow:
                    try:
                        ids[filled] = <int64_t>PyLong_AsUnsignedLongLong(item)
                    except OverflowError:
                        return None
                    huge_count += 1
                filled += 1
            bag_count += 1
            offsets[bag_count] = filled
    if huge_count:
        if (id_array < 0).sum() > huge_count:  # some ids really are negative, so no one type holds them all
            return None
        id_array = id_array.view("uint64")
    cdef Jagged batch = blank(cls)
    batch.hold(names, id_array, offset_array, None)
    return batch
