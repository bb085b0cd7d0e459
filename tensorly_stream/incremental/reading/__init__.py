"""What a fitted model says about cells and about new slices. Nothing here changes it."""
