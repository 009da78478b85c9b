"""A bare convolution: its checks, its gradients and its operators."""
