from .abi cimport Kernels


cdef const Kernels* kernels
