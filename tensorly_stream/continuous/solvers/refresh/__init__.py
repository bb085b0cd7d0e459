"""The default solver. `solver` says how its parts work together."""
