"""Every kernel compiles with NVRTC for every supported card. This needs no GPU."""

import re
from importlib.resources import files

import pytest
from emulator import Emulator

from refimpl.testing import Plain, doctor
from refimpl_backends.cuda.fused import CudaOps
from refimpl_backends.cuda.source import options, program

nvrtc = pytest.importorskip("cupy.cuda", reason="needs the cuda12 or cuda13 extra").nvrtc
FLAGS = ["--device-as-default-execution-space", "--ptxas-options=-v"]  # CuPy gives the first too


class Collector(Emulator):
    """Notes which kernels are asked for, and runs none."""

    def __init__(self, arch, processors, wanted):
        super().__init__(processors)
        self.arch, self.nvrtc, self.wanted = arch, nvrtc.getVersion(), wanted

    def compile(self, name, defines):
        self.wanted[name, *defines.items()] = name, defines
        return lambda *launch: None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("arch", "half"),
    [(arch, "float16") for arch in (75, 86, 89, 120)] + [(arch, "bfloat16") for arch in (80, 90, 100)],
)
def test_kernels_compile_and_keep_their_arrays_in_registers(arch, half):
    if arch >= 100 and nvrtc.getVersion() < (12, 8):
        pytest.skip("this NVRTC is older than the card")
    wanted = {}
    for processors, dtype in [(1, None), (132, "fp8" if arch >= 89 else None)]:
        ops = CudaOps(Collector(arch, processors, wanted), dtype, half)
        for op, pinned in doctor.checks_for(ops):
            getattr(Plain(ops), op)(**doctor.case_for(ops, op, **pinned))
        ops.kernel("advance_beams")  # which only a whole search reaches
    sources = {path.name for path in (files("refimpl_backends.cuda") / "kernels").iterdir()}
    unused = {name for name in sources if name.endswith(".cu")} - {
        f"{name}.cu" for name, _ in wanted.values()
    }
    hopper = {name for name in sources if name.startswith("hopper_") and not ops.on_hopper}
    assert unused - hopper == (
        {"convert_fp8.cu", "rescale.cu"} if arch < 89 else {"rescale.cu"} if arch == 90 else set()
    )

    for name, defines in wanted.values():
        handle = nvrtc.createProgram(program(name, {"ARCH": arch, **defines}), f"{name}.cu", [], [])
        try:
            nvrtc.compileProgram(handle, [*options(defines), f"-arch=sm_{arch}", *FLAGS])
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(handle))
        log = nvrtc.getProgramLog(handle)
        assert nvrtc.getCUBIN(handle) and "Potential Performance Loss" not in log, log
        # A register array that the compiler moved to memory would be far larger than this.
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 64, (name, defines, log)
        nvrtc.destroyProgram(handle)
