"""The solver that follows a window whose absent cells are missing. The model is that of `models.missing`."""
