"""Whisper, Voxtral and AuriStream in plain Python. Start with `refimpl.load`."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import AudioTooLongError, BackendError, CheckpointError, InputError, RefimplError

if TYPE_CHECKING:
    from .embedding.store import load_embeddings
    from .families import load
    from .porting.api import compare, trace
    from .transcript import load_transcript

__all__ = [
    "AudioTooLongError",
    "BackendError",
    "CheckpointError",
    "InputError",
    "RefimplError",
    "compare",
    "load",
    "load_embeddings",
    "load_transcript",
    "trace",
]

# Imported on first use, so that `refimpl --help` does not wait for numpy.
_LAZY = {
    "compare": ".porting.api",
    "trace": ".porting.api",
    "load": ".families",
    "load_embeddings": ".embedding.store",
    "load_transcript": ".transcript",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'refimpl' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)
