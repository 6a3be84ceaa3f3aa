"""What a mistake is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..steps import Step


class Mistake(NamedTuple):
    cause: str
    detail: str
    step: Step
    wrong: Step  # takes the step's arguments
    applies: Callable[..., Any] = lambda *_: True  # takes them too, without the tracer
    odds: float = 1.0  # likelier mistakes are tried sooner
    subtle: bool = False  # it may be smaller than the tolerance
    leaves: float = 0.01  # the share of the error that it may leave unexplained, and still be named
    first: float | None = None  # `wrong` takes a number `by`, which is fitted from this value; 0 is right
