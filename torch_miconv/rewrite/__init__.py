"""Rewriting whole models: convert, fuse and the torch.compile backend."""
