"""Building, loading and launching the kernels of csrc/."""
