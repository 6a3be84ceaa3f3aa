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
CHOSEN = "not (cpu or cuda or cupy or real_widths or trained or tiny)"

SCALE = "(q / math.sqrt(q.shape[-1]))"
ROTATE = """a, b = xp.split(x, 2, axis=-1)
    return xp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)"""
NEIGHBOURS = """a, b = x[..., ::2], x[..., 1::2]
    return xp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(x.shape)"""
ROOT_MEAN = "xp.sqrt((x * x).mean(axis=-1, keepdims=True) + w.eps) * w.gain"
CORNERS = "np.where(mel < 15, mel * 1000 / 15, 1000 * np.exp((mel - 15) * step))"
MUTANTS = {  # the file in refimpl/, the right text, and the wrong
    "tanh GELU": ("ops.py", "erf(x / math.sqrt(2))", "xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x))"),
    "missing attention scale": ("ops.py", SCALE, "q"),
    "doubled attention scale": ("ops.py", SCALE, "(q / q.shape[-1])"),
    "missing bias": ("ops.py", "y = y + w.bias", "pass"),
    "missing bias in LayerNorm": ("ops.py", "* w.gain + w.bias", "* w.gain"),
    "transposed weight": ("ops.py", "dense(w, x.dtype).T", "dense(w, x.dtype).reshape(w.weight.shape[::-1])"),
    "wrong epsilon in LayerNorm": ("checkpoints/loader.py", "1e-5", "1e-6"),
    "wrong epsilon in Voxtral": ("ops.py", "w.eps) * w.gain\n", "1e-6) * w.gain\n"),
    "wrong epsilon in AuriStream": ("checkpoints/auristream.py", "EPS = 1e-6", "EPS = 1e-5"),
    "LayerNorm for RMSNorm": (
        "ops.py",
        "w: RMSNorm) -> Array:",
        "w: RMSNorm) -> Array:\n    x = x - x.mean(-1, keepdims=True)",
    ),
    "RoPE pairing": ("ops.py", ROTATE, NEIGHBOURS),
    "RoPE sign": ("ops.py", "xp.sin(angle)", "-xp.sin(angle)"),
    "RoPE base": ("checkpoints/voxtral.py", 'positive(text, "rope_theta")', "1e4"),
    "RoPE offset": ("ops.py", "pos.astype(x.dtype)", "(pos + 1).astype(x.dtype)"),
    "RoPE offset of queries": (
        "backend.py",
        "self.rope(q, inv_freq, pos)",
        "self.rope(q, inv_freq, pos + 1)",
    ),
    "missing causal mask": ("ops.py", "if pos is None:", "if True:"),
    "wrong key-head grouping": ("ops.py", "xp.repeat(x, group, axis=1)", "xp.tile(x, (1, group, 1, 1))"),
    "swapped gate and up": ("ops.py", "gate, up = xp.split", "up, gate = xp.split"),
    "uncentred frames": ("mel.py", "samples[..., half:0:-1], samples,", "samples, 0 * samples[..., :half],"),
    "symmetric window": ("mel.py", "np.arange(FRAME) / FRAME)", "np.arange(FRAME) / (FRAME - 1))"),
    "HTK mel scale": ("mel.py", CORNERS, "700 * np.expm1(np.linspace(0, np.log1p(8000 / 700), bins + 2))"),
    "per-chunk mel floor": (
        "chat/clips.py",
        "log, log.max())",
        "log.reshape(-1, 3000 * bins), log.reshape(-1, 3000 * bins).max(1)[:, None])",
    ),
    "fp16 overflow": (
        "ops.py",
        ROOT_MEAN,
        ROOT_MEAN.replace("(x * x)", "xp.where(x * x > 65504, math.inf, x * x)"),
    ),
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
