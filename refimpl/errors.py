"""Expected failures. Each message is one line that names the cause."""


class RefimplError(Exception):
    """The base of every failure that the user can mend."""


class InputError(RefimplError, ValueError):
    """Audio, tokens or an option cannot be used."""


class AudioTooLongError(InputError):
    """Audio is longer than the limit."""


class CheckpointError(RefimplError, ValueError):
    """A model cannot be found, read or supported."""


class BackendError(RefimplError, RuntimeError):
    """A backend cannot work on this machine, or ran out of memory."""
