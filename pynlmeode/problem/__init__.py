"""A model bound to data: its parameters, its predictions with their derivatives, and the subjects' modes."""
