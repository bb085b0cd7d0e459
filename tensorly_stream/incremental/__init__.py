"""CP decomposition of a tensor that grows."""
