"""CP decompositions that stay current as data arrives."""

from tensorly_stream import datasets, metrics, plotting
from tensorly_stream._saving import load
from tensorly_stream.als.parafac import sparse_parafac
from tensorly_stream.continuous.estimator import ContinuousCP
from tensorly_stream.incremental.estimator import IncrementalParafac

__all__ = ["ContinuousCP", "IncrementalParafac", "datasets", "load", "metrics", "plotting", "sparse_parafac"]
