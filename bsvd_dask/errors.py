"""Errors that are not about one bad value. Those are plain `ValueError`s."""


class DivergenceError(FloatingPointError, ValueError):
    """Training ran away, because the learning rate is too high."""


class ClusterError(RuntimeError):
    """The cluster cannot do the work."""


class MissingFileError(FileNotFoundError, ValueError):
    """A path leads to nothing."""
