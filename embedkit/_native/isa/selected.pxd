from libc.stdint cimport int64_t

from ..runtime.kernel_table cimport Kernels


cdef const Kernels* kernels
cdef const Kernels* narrow_kernels


cdef inline const Kernels* kernels_for(int64_t dim) noexcept nogil:
    """Rows that do not fill two 16-lane vectors are quicker in 8 lanes."""
    return narrow_kernels if dim < 32 else kernels
