"""The solvers that follow a window, and the protocol that they share."""
