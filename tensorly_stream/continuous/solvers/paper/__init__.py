"""The five solvers of the SliceNStitch paper."""
