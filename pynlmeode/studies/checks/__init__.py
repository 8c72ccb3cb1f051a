"""Checks of a model against data simulated from it: the visual predictive check, NPDE, and exposure."""
