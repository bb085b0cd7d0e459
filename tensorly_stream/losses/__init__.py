"""Poisson counts and missing cells. Under both, entries add to sums of rows, and a row is solved from its sums."""
