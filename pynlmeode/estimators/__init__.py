"""Estimators. They see a model only through the seam: nothing here knows of doses or solvers."""
