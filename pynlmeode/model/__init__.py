"""The description of a model. Nothing here sees data."""
