"""The compiled arithmetic that all solvers share."""
