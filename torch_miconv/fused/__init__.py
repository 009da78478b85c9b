"""What runs a fused chain: its description, the batch-norm passes, and their place in autograd."""
