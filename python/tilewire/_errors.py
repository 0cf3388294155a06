"""The exceptions. "Breaks" means that the communicator can afterwards only be closed."""


class Error(Exception):
    """Any failure of tilewire."""


class InvalidArgument(Error, ValueError):
    """A bad argument. In a collective call it may be another rank's."""


class Mismatch(Error):
    """The ranks made different collective calls."""


class OutOfMemory(Error, MemoryError):
    """Memory ran out. In a collective call it may be another rank's."""


class Timeout(Error):
    """A wait passed its deadline. Breaks, except in a Window, Event or Scheduler."""


class Aborted(Error):
    """A rank called abort() or was interrupted. Breaks."""


class DeviceFault(Error):
    """The device found a fault in a kernel, on this rank or another. Breaks."""


class TaskFailed(Error):
    """A task was cancelled because one before it failed, whose exception is the __cause__."""


class PeerLost(Error):
    """A rank died, or left before it had done its part. Breaks."""

    rank: int
    """The first rank lost."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


# Tracebacks and pickles show the public name.
for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "tilewire"
