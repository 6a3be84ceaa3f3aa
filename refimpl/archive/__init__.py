"""Many recordings at once: finding them in folders, and giving each an output name of its own."""

from .inputs import STDIN, Input, gather
from .outputs import Outputs

__all__ = ["STDIN", "Input", "Outputs", "gather"]
