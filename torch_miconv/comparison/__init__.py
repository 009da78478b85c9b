"""`compare`: one model on stock PyTorch and on torch_miconv, side by side."""
