"""Choosing a solver and a config for each problem."""
