"""The fast half of input checking. Every array that a kernel sees has passed through here."""

import math
import sys

import numpy as np

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_IsValid
from libc.stdint cimport int32_t, uint32_t, uint16_t, uintptr_t

from .abi cimport CACHE_LINE, SIGNED_IDS, UNSIGNED_IDS, index_type, steps_within
from .traits cimport BFLOAT16, FLOAT16, FLOAT32

from ..._checks import coerce, faults
from ..._checks.brevity import shown_type
from ..._checks.loans import Loan

cnp.import_array()

cdef enum:
    ALIGN_FROM = 1 << 14  # values; a smaller result stays in cache, where its alignment matters less

cdef object FLOAT32_DTYPE = np.dtype(np.float32)
cdef object MODULES = sys.modules


cdef class RowBlock:
    """A 2-D array with contiguous rows, described once for the kernels."""

    def __init__(self, ndarray array not None, int format, int64_t dim):
        self.array = array
        self.rows = rows_of(array, format, dim)


cdef class KeyedBags:
    """All that a driver needs of a batch: the bags of each key."""

    cdef int bags(self, Py_ssize_t key, Bags* bags) except -1:
        raise NotImplementedError


cdef Rows rows_of(ndarray array, int format, int64_t dim) noexcept:
    return Rows(
        data=<char*>cnp.PyArray_DATA(array), count=array.shape[0], dim=dim, stride=array.strides[0],
        row_bytes=array.shape[1] * cnp.PyArray_ITEMSIZE(array), format=format,
    )


cdef int float_format(ndarray array) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    return FLOAT32 if number == cnp.NPY_FLOAT32 else FLOAT16 if number == cnp.NPY_FLOAT16 else BFLOAT16


cdef ndarray new_vector(int64_t length, int type_number):
    cdef cnp.npy_intp size = length
    return cnp.PyArray_SimpleNew(1, &size, type_number)


cdef ndarray shortened(ndarray vector, int64_t length):
    """A vector from new_vector, or None, cut to the part that was filled."""
    return vector if vector is None or vector.shape[0] == length else vector[:length]


cpdef lender_of(ndarray array):
    """The tensor whose memory `array` views, or the DLPack capsule that may hide one; otherwise None.

    See `_checks/loans.py` for why it matters. An array in NumPy's own memory costs a pointer or two.
    """
    cdef PyObject* base = cnp.PyArray_BASE(array)
    while base != NULL and cnp.PyArray_Check(<object>base):
        base = cnp.PyArray_BASE(<ndarray>base)
    if base == NULL or type(<object>base) is bytes:
        return None
    owner, torch = <object>base, MODULES.get("torch")
    if torch is None:
        return None
    if PyCapsule_CheckExact(owner):
        from_dlpack = PyCapsule_IsValid(owner, "numpy_dltensor") or PyCapsule_IsValid(owner, "numpy_dltensor_versioned")
        return owner if from_dlpack else None
    if isinstance(owner, torch.Tensor):
        return owner
    # np.frombuffer and np.lib.stride_tricks each put an object of their own between two arrays.
    inner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return lender_of(<ndarray>inner) if cnp.PyArray_Check(inner) else None


cpdef loan_of(ndarray array, str what):
    """A `Loan` if `array` views a tensor, otherwise None. It raises if the tensor's memory has already moved."""
    lender = lender_of(array)
    return None if lender is None or PyCapsule_CheckExact(lender) else Loan(array, lender, what)


cdef ndarray safe_to_keep(ndarray array, str what):
    """`array`, which may be None, or a copy if PyTorch could move its memory."""
    if array is None or cnp.PyArray_BASE(array) == NULL or lender_of(array) is None:
        return array
    loan_of(array, what)
    return array.copy()


cdef inline bint is_clean(value) noexcept:
    return cnp.PyArray_CheckExact(value) and cnp.PyArray_ISCARRAY_RO(<ndarray>value)


cpdef ndarray as_integers(value, str what):
    """`value` as a contiguous int32, int64 or uint64 array; itself if it is one."""
    if is_clean(value) and cnp.PyArray_TYPE(<ndarray>value) in (cnp.NPY_INT32, cnp.NPY_INT64, cnp.NPY_UINT64):
        return <ndarray>value
    return coerce.integers(value, what)


cpdef ndarray as_weights(value, str what):
    """`value` as a contiguous array of finite float32; itself if it is one."""
    cdef ndarray weights
    if is_clean(value) and cnp.PyArray_TYPE(<ndarray>value) == cnp.NPY_FLOAT32:
        weights = <ndarray>value
    else:
        weights = coerce.floats(value, what)
    cdef const uint32_t* bits = <const uint32_t*>cnp.PyArray_DATA(weights)
    cdef uint32_t carries = 0
    cdef int64_t i
    for i in range(cnp.PyArray_SIZE(weights)):
        carries |= (bits[i] & 0x7F800000u) + 0x00800000u  # only a full exponent carries into the sign
    if carries >> 31:
        faults.reject_weights(weights, what)
    return weights


cdef ndarray weights_for(value, ndarray ids):
    if value is None:
        return None
    cdef ndarray weights = as_weights(value, "weights")
    if not cnp.PyArray_SAMESHAPE(weights, ids):
        raise ValueError(
            f"there are {ids.size} ids of shape {(<object>ids).shape}, "
            f"but {weights.size} weights of shape {(<object>weights).shape}"
        )
    return weights


cdef bint rises_to(const index_type* offsets, int64_t size, int64_t count) noexcept:
    return offsets[0] == 0 and offsets[size - 1] == count and steps_within(offsets, size - 1, 0, offsets[size - 1])


cdef ndarray as_offsets(value, int64_t count, str what, str unit):
    cdef ndarray offsets = as_integers(value, what)
    cdef void* data = cnp.PyArray_DATA(offsets)
    if not (offsets.ndim == 1 and offsets.shape[0] and (
        rises_to(<const int64_t*>data, offsets.shape[0], count) if cnp.PyArray_ITEMSIZE(offsets) == 8
        else rises_to(<const int32_t*>data, offsets.shape[0], count)
    )):
        faults.reject_offsets(offsets, count, what, unit)
    return offsets


def check_offsets(offsets, count, what="offsets", unit="ids"):
    return as_offsets(offsets, count, what, unit)


cdef Bags bags_of(ndarray ids, ndarray offsets, ndarray weights) noexcept:
    cdef Bags bags
    bags.ids = data_of(ids)
    bags.offsets = data_of(offsets)
    bags.weights = <const float*>data_of(weights)
    bags.begin = bags.length = 0
    bags.end = cnp.PyArray_SIZE(ids)
    bags.wide_ids = cnp.PyArray_ITEMSIZE(ids) == 8
    bags.kind = UNSIGNED_IDS if cnp.PyArray_ISUNSIGNED(ids) else SIGNED_IDS
    bags.wide_offsets = offsets is not None and cnp.PyArray_ITEMSIZE(offsets) == 8
    return bags


cdef bint rows_are_apart(ndarray array) except -1:
    """Whether no two rows share memory, as they can after broadcasting."""
    if array.ndim == 2:
        return array.shape[0] == 1 or abs(array.strides[0]) >= array.shape[1] * cnp.PyArray_ITEMSIZE(array)
    reach = array.itemsize
    for stride, length in sorted([(abs(array.strides[axis]), array.shape[axis]) for axis in range(array.ndim)]):
        if length > 1 and stride < reach:
            return False
        reach += stride * (length - 1)
    return True


cpdef ndarray aligned_empty(tuple shape, dtype):
    """A new array that starts on a cache line, so that a row touches as few lines as it can."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, buffer, -<uintptr_t>data_of(buffer) % CACHE_LINE)


cpdef ndarray check_out(out, tuple shape, dtype):
    """`out` if a kernel can fill it, or a new array. A `dtype` of None allows every float format."""
    if out is None:
        dtype = FLOAT32_DTYPE if dtype is None else dtype
        return np.empty(shape, dtype) if math.prod(shape) < ALIGN_FROM else aligned_empty(shape, dtype)
    if not cnp.PyArray_Check(out):
        raise TypeError(f"out must be a NumPy array of shape {shape}, not {type(out).__name__}")
    cdef ndarray array = <ndarray>out
    cdef int axis, last = array.ndim - 1
    if dtype is not None:
        if array.descr != dtype:
            raise TypeError(f"out must have dtype {dtype}, not {shown_type(array.descr)}")
    elif not cnp.PyArray_ISNOTSWAPPED(array) or (
        float_format(array) == BFLOAT16 and out.dtype.type.__name__ != "bfloat16"
    ):
        raise TypeError(f"out must have dtype float32, float16 or bfloat16, not {shown_type(array.descr)}")
    if array.ndim != len(shape):
        raise ValueError(f"out must have shape {shape}, not {out.shape}")
    for axis in range(array.ndim):
        if array.shape[axis] != <Py_ssize_t>shape[axis]:
            raise ValueError(f"out must have shape {shape}, not {out.shape}")
    loan_of(array, "out")
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError("out is read-only; it must be writable")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        if array.shape[last] > 1 and array.strides[last] != cnp.PyArray_ITEMSIZE(array):
            raise ValueError(f"out must be contiguous along its last axis, but has strides {out.strides}")
        if not rows_are_apart(array):
            raise ValueError(f"the rows of out must not overlap each other, but it has strides {out.strides}")
    return array


cpdef bint has_infinite_half(ndarray array) except -1:
    """Whether a result that `check_out` has passed is float16, and holds an infinity."""
    if cnp.PyArray_TYPE(array) != cnp.NPY_FLOAT16:
        return False
    if array.ndim != 2:
        if not (cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_SIZE(array)):
            return np.isinf(array).any()
        array = np.asarray(array).reshape(1, -1)
    cdef const uint16_t* bits
    cdef uint16_t found = 0
    cdef int64_t row, column, columns = array.shape[1]
    with nogil:
        for row in range(array.shape[0]):
            bits = <const uint16_t*>(<char*>cnp.PyArray_DATA(array) + row * array.strides[0])
            for column in range(columns):
                found |= bits[column] & 0x7FFF == 0x7C00
    return found != 0


cdef inline (uintptr_t, uintptr_t) extent(ndarray array) noexcept:
    cdef uintptr_t low = <uintptr_t>cnp.PyArray_DATA(array)
    cdef uintptr_t high = low + cnp.PyArray_ITEMSIZE(array)
    cdef int64_t reach
    cdef int axis
    for axis in range(array.ndim):
        reach = (array.shape[axis] - 1) * array.strides[axis]
        low += min(reach, 0)
        high += max(reach, 0)
    return low, high


cdef int check_one_apart(ndarray out, ndarray array) except -1:
    """Refuse an `out` that shares memory with `array`, which may be None."""
    cdef uintptr_t low, high, input_low, input_high
    if array is not None:
        low, high = extent(out)
        input_low, input_high = extent(array)
        if input_low < high and low < input_high and np.shares_memory(out, array):
            raise ValueError(f"out overlaps an input of shape {(<object>array).shape}; it must be separate memory")
    return 0


cpdef int check_apart(ndarray out, tuple inputs) except -1:
    for value in inputs:
        if cnp.PyArray_Check(value):
            check_one_apart(out, <ndarray>value)
    return 0


cdef class FixedInputs:
    """Arrays that are inputs of every call, with their extents worked out once."""

    def __cinit__(self, tuple arrays not None):
        self.arrays, self.extents = arrays, np.array([extent(<ndarray?>array) for array in arrays], np.uintp)

    cdef int check_apart(self, ndarray out) except -1:
        cdef const uintptr_t* extents = <const uintptr_t*>data_of(self.extents)
        cdef uintptr_t low, high
        cdef Py_ssize_t i
        low, high = extent(out)
        for i in range(self.extents.shape[0]):
            if extents[2 * i] < high and low < extents[2 * i + 1]:
                return check_apart(out, self.arrays)
        return 0
