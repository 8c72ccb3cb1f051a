"""Figures from results. Each function returns a matplotlib figure, whose ``table`` holds the numbers it shows."""
