"""The tensor window: its cells, the schedule of their changes, their scores, and the loop over events."""
