"""Fault campaigns. docs/durability.md has their commands and results; the tests run a slice."""
