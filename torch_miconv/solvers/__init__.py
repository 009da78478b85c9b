"""The solver contract, the registry, and one file per solver."""
