"""Solvers that run several neighbouring layers as one kernel, in inference on a GPU."""
