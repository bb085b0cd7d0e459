"""What all estimators share: their protocol, checks, limits, saved files, threads and the edge to backends."""
