"""The solvers for ``loss="poisson"`` and ``absent="missing"``: the sweeps of `losses`, a slice after each event."""
