"""Reading data files as they arrive. ``reader.read`` is the way in."""
