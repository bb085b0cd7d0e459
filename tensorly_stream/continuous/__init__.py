"""A CP decomposition of a sliding window, updated on every event."""
