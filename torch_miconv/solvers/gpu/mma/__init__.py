"""The parts of `igemm_mma`: its GEMM, the forms that a convolution takes for it, and its estimates."""
