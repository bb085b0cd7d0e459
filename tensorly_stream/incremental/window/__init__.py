"""A window: the slices that it holds, and the default model of them."""
