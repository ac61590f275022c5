"""Looking inside a store: a local page, and episodes as image files."""
