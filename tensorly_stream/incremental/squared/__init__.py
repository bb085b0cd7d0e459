"""The default model of all the past: squared error, with absent cells as zeros."""
