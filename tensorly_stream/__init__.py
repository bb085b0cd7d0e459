"""CP decompositions that stay current as data arrives."""
