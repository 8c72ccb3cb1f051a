"""What can go wrong on R's side."""

from pynlmeode.errors import ModelError


class RError(RuntimeError):
    """R stopped with an error."""


class RUnavailableError(RError, ImportError):
    """R, rpy2 or an R package is missing. The message says what to install."""


class InexpressibleError(ModelError):
    """R's nlme has no way to state the model."""

    def __init__(self, what: str) -> None:
        super().__init__(f"R's nlme cannot express {what}.")

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return ModelError, self.args
