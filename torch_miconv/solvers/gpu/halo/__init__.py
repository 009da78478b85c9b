"""Narrow layers on Hopper, from haloed tiles. The kernels are in csrc/gpu/sm90/halo/."""
