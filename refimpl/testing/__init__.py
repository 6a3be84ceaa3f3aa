"""Property tests for a port: one function, or a whole backend.

testing.check("rms_norm", lambda x, gain, eps: my_rms_norm(x, gain, eps), dtype="float16")
testing.check_backend(MyOps())
"""

from collections.abc import Callable
from itertools import product

from ..backend import Ops, as_dtype
from ..checks import whole
from ..errors import InputError
from . import strategies
from .cases import draw
from .plain import Plain
from .properties import PROPERTIES, Subject
from .tolerance import assert_close, tolerance

__all__ = ["OPS", "PROPERTIES", "Plain", "assert_close", "check", "check_backend", "strategies", "tolerance"]

OPS = tuple(PROPERTIES)
FLOATS = ("float64", "float32", "float16", "bfloat16")


def known(op: str) -> str:
    if op not in OPS:
        raise InputError(f"unknown op {op!r}; choose from {', '.join(OPS)}")
    return op


def check(op: str, function: Callable[..., object], dtype: str = "float32", examples: int = 25) -> None:
    """Run every property of `op` on a function of numpy arrays. A failure raises AssertionError.

    The function takes the arguments of `Plain`'s method of that name, and computes in `dtype`.
    """
    if dtype not in FLOATS:
        raise InputError(f"unknown dtype {dtype!r}; choose from {', '.join(FLOATS)}")
    subject = Subject(known(op), function, as_dtype(dtype))
    cases = [draw(op, dtype, seed) for seed in range(whole("examples", examples, 1))]
    for holds, case in product(PROPERTIES[op], sorted(cases, key=lambda case: case.size)):
        try:
            holds(subject, case)
        except Exception as error:
            if isinstance(error, AssertionError):
                error.args = (f'{op} in {dtype} fails "{holds.__name__.replace("_", " ")}": {error}',)
            error.add_note(f"The smallest case that fails is {case}")
            raise


def check_backend(ops: Ops, *names: str, examples: int = 25) -> None:
    """`check` the named ops of a backend, or all of them, in the backend's own dtype."""
    for op in names or OPS:
        check(op, getattr(Plain(ops), known(op)), ops.dtype.name, examples)
