"""A Hypothesis strategy for each op, as in `strategies.rope("float32")`. They need the `testing` extra."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .cases import BUILDERS, Case, draw

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def __getattr__(op: str) -> Callable[..., "SearchStrategy[Case]"]:
    if op not in BUILDERS:
        raise AttributeError(f"there is no strategy for {op!r}")
    from hypothesis.strategies import integers

    return lambda dtype="float32": integers(0, 2**32).map(partial(draw, op, dtype))
