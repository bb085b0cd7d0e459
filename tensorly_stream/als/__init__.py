"""Alternating least squares."""

from tensorly_stream.als.static import decompose

__all__ = ["decompose"]
