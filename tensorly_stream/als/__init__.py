"""Alternating least squares."""

from tensorly_stream.als.static import INITS, decompose

__all__ = ["INITS", "decompose"]
