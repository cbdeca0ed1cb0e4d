"""What kernels and drivers share: the ABI, arrays, threads and the CPU quota."""
