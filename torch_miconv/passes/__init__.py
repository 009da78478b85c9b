"""The kernels that are no convolution: norms, sums, casts and pooling."""
