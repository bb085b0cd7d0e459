"""The solver that follows a window of Poisson counts. The model is that of `models.poisson`."""
