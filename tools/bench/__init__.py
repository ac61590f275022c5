"""Benchmarks. docs/performance.md has their commands, method and current figures."""
