"""CP decomposition of a tensor that grows."""

from tensorly_stream.incremental.estimator import IncrementalParafac

__all__ = ["IncrementalParafac"]
