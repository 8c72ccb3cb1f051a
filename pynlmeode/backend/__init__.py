"""Derivatives, generated code and solvers. Nothing here knows of coefficients, random effects or data frames."""
