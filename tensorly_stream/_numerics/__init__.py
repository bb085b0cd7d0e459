"""Row products, row solves and tolerances, written once for the window's solvers and for static ALS."""
