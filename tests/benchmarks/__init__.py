"""Timings that need no R. Run ``python -m tests.benchmarks``."""
