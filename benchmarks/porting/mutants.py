"""Plants each known mistake in a copy of our own source, and checks that a golden or property test fails.

python benchmarks/porting/mutants.py [WORD]    # only the mistakes whose name has WORD
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = [
    "tests/auristream/test_golden.py",
    "tests/golden/test_whisper.py",
    "tests/testing/test_backends.py",
    "tests/voxtral/test_golden.py",
    "tests/porting/test_dumps.py::test_the_auristream_authors_tensors_raise_no_alarm",
]
# Not the other backends, which would differ from a mutant anyway, and not the slow tests.
CHOSEN = "not (cpu or cuda or cupy or real_widths or trained or tiny or jax or in_place or hypothesis)"

OPS, MEL = "reference/ops.py", "reference/mel.py"
SCALE = "self.widen(q) / math.sqrt(q.shape[-1])"
ROTATE = """a, b = halves(self.widen(x))
        return self.narrow(self.xp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1))"""
NEIGHBOURS = """a, b = x[..., ::2], x[..., 1::2]
        return self.xp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(x.shape)"""
RMS_NORM = "w: RMSNorm) -> Array:"
TANH = "self.xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x))"
CORNERS = "np.where(mel < 15, mel * 1000 / 15, 1000 * np.exp((mel - 15) * step))"
CHUNKS = "log.reshape(-1, 3000 * bins), log.reshape(-1, 3000 * bins).max(1)[:, None])"
MUTANTS = {  # the file in refimpl/, the right text, and the wrong
    "tanh GELU": (OPS, "self.erf(x / math.sqrt(2))", TANH),
    "missing attention scale": (OPS, SCALE, "self.widen(q)"),
    "doubled attention scale": (OPS, SCALE, "self.widen(q) / q.shape[-1]"),
    "missing bias": (OPS, "y = y + w.bias", "pass"),
    "missing bias in LayerNorm": (OPS, "* w.gain + w.bias", "* w.gain"),
    "transposed weight": (OPS, "@ weight.T", "@ weight.reshape(weight.shape[::-1])"),
    "wrong epsilon in LayerNorm": ("checkpoints/loader.py", "1e-5", "1e-6"),
    "wrong epsilon in Voxtral": (OPS, "w.eps) * w.gain)", "1e-6) * w.gain)"),
    "wrong epsilon in AuriStream": ("auristream/checkpoint.py", "EPS = 1e-6", "EPS = 1e-5"),
    "LayerNorm for RMSNorm": (OPS, RMS_NORM, f"{RMS_NORM}\n        x = x - x.mean(-1, keepdims=True)"),
    "RoPE pairing": (OPS, ROTATE, NEIGHBOURS),
    "RoPE sign": (OPS, "self.xp.sin(angle)", "-self.xp.sin(angle)"),
    "RoPE base": ("voxtral/checkpoint.py", 'positive(text, "rope_theta")', "1e4"),
    "RoPE offset": (OPS, "self.widen(pos)", "self.widen(pos + 1)"),
    "RoPE offset of queries": (OPS, "self.rope(q, inv_freq, pos)", "self.rope(q, inv_freq, pos + 1)"),
    "missing causal mask": (
        OPS,
        "if pos is None:\n            return scores",
        "if True:\n            return scores",
    ),
    "wrong key-head grouping": (OPS, "xp.repeat(x, group, axis=1)", "xp.tile(x, (1, group, 1, 1))"),
    "swapped gate and up": (OPS, "gate, up = halves", "up, gate = halves"),
    "uncentred frames": (MEL, "xp.flip(before, axis=-1), samples,", "samples, 0 * before,"),
    "symmetric window": (MEL, "np.arange(FRAME) / FRAME)", "np.arange(FRAME) / (FRAME - 1))"),
    "HTK mel scale": (MEL, CORNERS, "700 * np.expm1(np.linspace(0, np.log1p(8000 / 700), bins + 2))"),
    "per-chunk mel floor": ("voxtral/clips.py", "log, ops.xp.max(log))", CHUNKS),
    "fp16 overflow": (OPS, "xp.mean(x * x,", "xp.mean(xp.where(x * x > 65504, math.inf, x * x),"),
}


def first_failure(copy):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "--tb=no",
        "-p",
        "no:cacheprovider",
        "-k",
        CHOSEN,
        *TESTS,
    ]
    run = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if run.returncode == 0:
        return None
    return (re.search(r"^FAILED (\S+)", run.stdout, re.MULTILINE) or sys.exit(run.stdout + run.stderr))[1]


def main(word=""):
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "copy"
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        if failure := first_failure(copy):
            sys.exit(f"{failure} fails with no mistake planted")
        for name, (file, right, wrong) in MUTANTS.items():
            if word in name:
                path = copy / "refimpl" / file
                source = path.read_text()
                assert right in source, f"{name}: {file} has changed"
                path.write_text(source.replace(right, wrong))
                failure = first_failure(copy)
                path.write_text(source)
                shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
                print(f"{name}: {failure or 'NOT CAUGHT'}", flush=True)
                missed += not failure
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
