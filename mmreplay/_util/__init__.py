"""Helpers that know nothing of how a store works."""
