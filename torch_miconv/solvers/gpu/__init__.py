"""Solvers that run on GPUs alone."""
