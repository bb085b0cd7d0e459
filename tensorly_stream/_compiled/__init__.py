"""The only folder that touches the internals of numba and llvmlite, which is why numba has an upper bound.

Each file says what numba's public interface lacks for its job.
"""
