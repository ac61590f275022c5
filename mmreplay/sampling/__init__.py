"""Which ids to draw, and which view of them to read."""
