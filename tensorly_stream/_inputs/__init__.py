"""What users hand over, turned into checked arrays or a clear error. Nothing here changes its input."""
