"""The exceptions, whose messages are those of the command line."""


class Error(Exception):
    """The base of oxteam's exceptions."""

    __module__ = "oxteam"


class ConfigError(Error, ValueError):
    """The config or an argument is wrong."""

    __module__ = "oxteam"


class DataError(Error, ValueError):
    """A row, a column or a file is wrong."""

    __module__ = "oxteam"


class RunError(Error, RuntimeError):
    """A disk, a command, a GPU or a rank has failed, or training has diverged."""

    __module__ = "oxteam"
