"""NONMEM's control streams and result files."""
