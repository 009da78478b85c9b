"""The kernels of igemm_triton. Importing a module here imports Triton."""
