"""Timings that need no R.

``python -m tests.benchmarks`` prints them, and then races the peers that are installed.
"""
