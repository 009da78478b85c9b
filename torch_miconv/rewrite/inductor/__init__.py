"""The compile backend's own rewrites."""
