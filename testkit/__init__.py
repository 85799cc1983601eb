"""Tiny checkpoints, clusters and stand-ins, for tests and benchmarks alike. Not in the wheel."""
