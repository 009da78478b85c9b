"""From a graph to calls of fused stages."""
