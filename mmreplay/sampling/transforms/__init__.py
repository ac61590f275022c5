"""What changes the values of a batch after they are read."""
