"""All that runs on Spark. It uses DataFrames alone, so a classic and a Connect session take the same path."""

from tensorly_stream.spark.keyed import score_by_key

__all__ = ["score_by_key"]
