"""Chains of ops: what each op is, how a chain is cut into stages, and how a stage runs."""
