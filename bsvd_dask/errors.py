"""The exceptions and warnings of this package."""

import inspect
import warnings


class InputError(ValueError):
    """Something that the user passed cannot be used. The message gives the cause and the cure.

    `options` are the Python parameters that the message names, such as "n_factors". The command
    uses them to add the matching flags, so nothing has to parse the message.
    """

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options


class Advice(str):
    """The text of a warning, with the `options` that it names, as `InputError` has them."""

    options: tuple[str, ...]

    def __new__(cls, message: str, *options: str) -> "Advice":
        advice = super().__new__(cls, message)
        advice.options = options
        return advice


class InputWarning(UserWarning):
    """The input was used, but looks wrong. `options` are as for `InputError`."""

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options or getattr(message, "options", ())


class NoRatingsError(InputError):
    """A source is empty, or every one of its rows was skipped."""


class DivergenceError(FloatingPointError, InputError):
    """The training error grew without bound, because the learning rate is too high."""

    def __init__(self, message: str) -> None:
        InputError.__init__(self, message, "learning_rate")


class ClusterError(RuntimeError):
    """The cluster cannot do the work. `options` are as for `InputError`."""

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options


class GpuError(RuntimeError):
    """A GPU failed, or gave a wrong answer. `options` are as for `InputError`."""

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options


class GpuMemoryError(GpuError, MemoryError):
    """A GPU has too little free memory."""


class ConflictError(InputError):
    """A model file was changed by someone else, and saving over it would undo their change."""


class MissingFileError(FileNotFoundError, ValueError):
    """A path leads to nothing."""


def warn(warning: Warning | str) -> None:
    """Issue `warning` as coming from the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
