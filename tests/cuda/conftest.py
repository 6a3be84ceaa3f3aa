import functools

import pytest
from emulator import Emulator

import refimpl
from refimpl.registry import NoGpuError
from refimpl_backends import cuda


@functools.cache
def has_card():
    try:
        return bool(cuda.open_device(None))
    except NoGpuError:
        return False


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    """With a card these tests run on it. Without one, the cuda backend finds the emulator instead."""
    if not has_card():
        monkeypatch.setattr(cuda, "open_device", lambda index: Emulator())
    return not has_card()


@pytest.fixture
def tiny(golden):
    return lambda family, backend="cuda", dtype=None: refimpl.load(
        golden / family / "checkpoint", backend, dtype
    )
