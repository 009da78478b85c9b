"""The Hopper GEMM that `igemm_sm90`, `pointwise`, `stem` and `grouped` lower their problems to."""
