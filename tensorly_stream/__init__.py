"""CP decompositions that stay current as data arrives."""

from tensorly_stream._saving import load

__all__ = ["load"]
