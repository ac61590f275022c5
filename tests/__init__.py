"""A regular package, so that one of the same name in some dependency cannot hide it."""
