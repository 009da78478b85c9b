"""What everything else may use: PyTorch's private names, warnings, text, and old import paths."""
