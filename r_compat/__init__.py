"""Comparisons with R."""
