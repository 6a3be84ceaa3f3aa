"""What the backend asks of CuPy, NVRTC and cuBLASLt, as far as it can be checked with no card."""

import ctypes
import re
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from emulator import Emulator
from pages import ROOT

from refimpl import BackendError
from refimpl.reference.arrays import ArrayModule
from refimpl_backends import cuda
from refimpl_backends.cuda import blas, source
from refimpl_backends.cuda.fused import CudaOps

open_device = cuda.open_device  # before the fixture replaces it


def installed(monkeypatch, driver, cupy, nvrtc, cublas, arch=90):
    def give(value):
        return lambda pointer: setattr(pointer._obj, "value", value)

    calls = SimpleNamespace(cuInit=int, cuDeviceGetCount=give(1), cuDriverGetVersion=give(1000 * driver))
    calls.cuDevicePrimaryCtxRetain = lambda *_: 0
    card = object.__new__(cuda.CudaDevice)
    card.label, card.arch, card.nvrtc = "card", arch, nvrtc
    card.cuda = SimpleNamespace(driver=SimpleNamespace(get_build_version=lambda: 1000 * cupy + 90))
    monkeypatch.setattr(
        blas, "library", lambda: SimpleNamespace(cublasLtGetCudartVersion=lambda: 1000 * cublas)
    )
    monkeypatch.setattr(cuda, "driver", lambda: calls)
    monkeypatch.setattr(cuda, "CudaDevice", lambda index: card)
    return card


@pytest.mark.parametrize(
    "versions", [(12, 12, (12, 0), 12), (13, 12, (12, 8), 12, 120), (13, 13, (13, 0), 13)]
)
def test_matching_libraries_are_accepted(monkeypatch, versions):
    assert installed(monkeypatch, *versions) is open_device(None)


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ((12, 12, (13, 5), 13), r"CuPy is for CUDA 12, NVRTC is for CUDA 13.*nvidia-cuda-nvrtc.*\[cuda12\]"),
        (
            (13, 12, (12, 9), 13),
            r"cuBLAS is for CUDA 13.*uninstall -y cupy-cuda12x cupy-cuda13x`.*\[cuda13\]",
        ),
        ((13, 12, (12, 4), 12, 120), "needs NVRTC 12.8"),
    ],
)
def test_libraries_that_cannot_work_are_named_with_a_remedy(monkeypatch, versions, message):
    installed(monkeypatch, *versions)
    with pytest.raises(BackendError, match=message):
        open_device(None)


@pytest.mark.parametrize(
    ("nvrtc", "wgmma"), [((12, 0), False), ((12, 8), False), ((12, 9), True), ((13, 0), True)]
)
def test_hoppers_kernels_need_an_nvrtc_that_takes_two_architectures(monkeypatch, nvrtc, wgmma):
    monkeypatch.setattr(Emulator, "nvrtc", nvrtc)
    assert CudaOps(Emulator(), None, "float16").on_hopper == wgmma


def test_a_matmul_with_no_algorithm_is_refused(monkeypatch):
    class FindsNothing:
        def __getattr__(self, name):
            return lambda *arguments: 0

    monkeypatch.setattr(blas, "library", FindsNothing)
    half = np.dtype("float16")
    with pytest.raises(BackendError, match=r"no algorithm .*\[40, 64\] by \[64, 72\]"):
        blas.Plan(ctypes.c_void_p(), 40, 72, 64, half, half, False, False, 72)(*[0] * 7)


def test_cublas_takes_the_description_of_an_fp8_matmul(monkeypatch):
    """Descriptors need no card, so the real library checks each attribute's number and size."""
    try:
        real, searches = blas.library(), []
    except (ImportError, RuntimeError):
        pytest.skip("needs cuBLAS, from the cuda12 or cuda13 extra")
    if real.cublasLtGetVersion() < blas.FIRST_WITH_ROW_SCALES:
        pytest.skip("this cuBLAS has no scales for rows")

    def attribute(number, value):
        size, written = ctypes.c_size_t(ctypes.sizeof(value)), ctypes.byref(ctypes.c_size_t())
        blas.check(
            real.cublasLtMatmulDescGetAttribute(plan.matmul, number, ctypes.byref(value), size, written)
        )
        return value.value

    def search():
        searches.append([attribute(number, ctypes.c_void_p()) for number in (17, 18)])
        return 1

    plan = blas.Plan(ctypes.c_void_p(), 1500, 64, 96, np.dtype("uint8"), np.dtype("float16"), True, True, 64)
    monkeypatch.setattr(plan, "find_algorithm", search)
    monkeypatch.setattr(real, "cublasLtMatmul", lambda *arguments: 0)
    plan(16, 32, 48, 0, 64, 80, 0, (256, 512))
    assert searches == [[512, 256]]  # the weight is cuBLAS's A
    assert [attribute(number, ctypes.c_int()) for number in (31, 32)] == [3, 3]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("arch", 86, "has no fp8, .* capability 8.9"), ("nvrtc", (12, 0), "NVRTC 12.4")],
)
def test_what_fp8_lacks_is_named(monkeypatch, name, value, message):
    monkeypatch.setattr(Emulator, name, value)
    monkeypatch.setattr(cuda, "open_device", lambda index: Emulator())
    with pytest.raises(BackendError, match=message):
        cuda.open_cuda("fp8", "float16", None)


def test_cupy_has_every_function_that_is_asked_of_an_array_module():
    cupy = pytest.importorskip("cupy")
    names = {name for name in (*vars(ArrayModule), *ArrayModule.__annotations__) if name[0] != "_"}
    for path in (*ROOT.glob("refimpl/**/*.py"), *ROOT.glob("backends/cuda/*.py")):
        names |= set(re.findall(r"\bxp\.(\w+)\(", path.read_text(encoding="utf-8")))
    assert len(names) > 40 and not {name for name in names if not hasattr(cupy, name)}


def test_a_kernel_must_be_given_each_of_its_arguments():
    pack, given = source.packer("activate", int), {"x": 64, "y": None, "size": 5, "width": 8}
    assert pack(**given) == struct.pack("PPqi0P", 64, 0, 5, 8)
    for name in given:
        with pytest.raises(TypeError, match=f"'{name}'"):
            pack(**{key: value for key, value in given.items() if key != name})
    with pytest.raises(TypeError, match="'height'"):
        pack(**given, height=1)
    with pytest.raises(struct.error):
        pack(**given | {"width": None})
