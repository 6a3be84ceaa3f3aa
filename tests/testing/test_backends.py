"""Our own backends, through the published properties."""

import subprocess
import sys

import pytest

from refimpl import testing
from refimpl.backend import Ops, as_dtype
from refimpl.registry import open_backend


@pytest.mark.parametrize("op", testing.OPS)
def test_backend(variant, op):
    testing.check_backend(open_backend(*variant), op)


@pytest.mark.parametrize("op", testing.OPS)
def test_cpu_in_float64(op):
    testing.check_backend(open_backend("cpu", "float64"), op, examples=8)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("op", testing.OPS)
def test_reference_with_16_bit_activations(op, dtype):
    ops = Ops()
    ops.dtype = as_dtype(dtype)
    testing.check_backend(ops, op, examples=6)


@pytest.mark.parametrize("op", testing.OPS)
def test_a_backend_that_cannot_write_in_place(op):
    testing.check_backend(Ops(xp=pytest.importorskip("array_api_strict")), op, examples=3)


def test_a_jax_backend_is_checked_on_jax_arrays():
    jax = pytest.importorskip("jax")

    class Approximate(Ops):
        def gelu(self, x):
            assert isinstance(x, jax.Array)
            return jax.nn.gelu(x)

    testing.check_backend(Approximate(xp=jax.numpy), "cross_attention", "next_token", examples=1)
    with pytest.raises(AssertionError, match="agrees with float64"):
        testing.check_backend(Approximate(xp=jax.numpy), "gelu", examples=1)


def test_checks_doctor_and_vectors_need_no_hypothesis():
    code = (
        "import sys; sys.modules['hypothesis'] = None; import refimpl.porting.vectors, refimpl.cli;"
        "refimpl.testing.check_backend(refimpl.backend.Ops(), 'gelu', examples=1);"
        "sys.exit(refimpl.cli.main(['doctor', '--backend', 'cpu']))"
    )
    assert "All checks passed" in subprocess.check_output([sys.executable, "-c", code], text=True)
