from ..runtime.abi cimport Kernels


cdef const Kernels* kernels
