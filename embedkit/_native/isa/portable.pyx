include "../kernels/body.pxi"
