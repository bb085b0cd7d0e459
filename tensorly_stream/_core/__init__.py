"""What every other folder builds on: compilation, row arithmetic, the estimator protocol, saved files."""
