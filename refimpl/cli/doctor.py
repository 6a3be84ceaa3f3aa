"""`refimpl doctor`."""

import argparse

from .common import add_backend_arguments

EXAMPLES = """  refimpl doctor
  refimpl doctor --backend cuda:1 --dtype bfloat16"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ..registry import backend_names, open_backend
    from ..testing.doctor import case_for, checks_for, measure, title

    # Whisper computes in float16 and the others in bfloat16, where the backend makes a difference.
    opened = [open_backend(args.backend, args.dtype)]
    other = open_backend(opened[0].name if args.backend == "auto" else args.backend, args.dtype, "bfloat16")
    opened += [other] * (other.dtype != opened[0].dtype)
    print(f"registered: {', '.join(backend_names())}")
    for key, value in opened[0].describe().items():
        print(f"{key.replace('_', ' ')}: {value}")
    failures = 0
    for ops in opened:
        print(f"\nEach op in {ops.dtype} against the numpy reference (relative error):")
        for op, pinned in checks_for(ops):
            error, allowed = measure(ops, op, case_for(ops, op, **pinned))
            verdict = "ok  " if error <= allowed else "FAIL"
            print(f"  {verdict} {error:.1e} of {allowed:.1e}  {title(op, pinned)}", flush=True)
            failures += error > allowed
    print(
        f"\n{failures} checks failed; do not trust this backend here." if failures else "\nAll checks passed."
    )
    return int(failures > 0)
