"""Races against other programs: ``python -m r_compat.compare``."""
