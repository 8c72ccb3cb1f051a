"""The errors and warnings that users see."""


class ModelError(ValueError):
    """The model is wrong as written, or asks for something that a method cannot do."""


class DataError(ValueError):
    """The data cannot be used as it is."""


class ConvergenceWarning(UserWarning):
    """A fit has not converged, or its result needs care."""


class DataWarning(UserWarning):
    """Rows were left out, or the data was read in a way worth knowing."""
