"""`refimpl compare`."""

import argparse
import json

from .trace import add_reference_arguments

EXAMPLES = """  refimpl compare port.safetensors --model tiny
  refimpl compare port.npz --model FOLDER --precision bfloat16 --json --plot errors.png

exit status: 0 if the port agrees, 1 if it diverges, 2 on an error or if too little could be checked"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "port", metavar="PORT", help="a safetensors or .npz file with audio, tokens and any traced tensors"
    )
    parser.add_argument(
        "--precision", help="the port's: float32, float16, bfloat16, int8 or fp8 (default: the dump's type)"
    )
    parser.add_argument("--rename", metavar="FILE", help="a JSON object from the port's names to ours")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--plot", metavar="FILE", help="draw error against depth (pip install matplotlib)")
    parser.add_argument(
        "--exhaustive", action="store_true", help="try every mistake at every place, however long it takes"
    )
    add_reference_arguments(parser)
    parser.set_defaults(failure=2)


def run(args: argparse.Namespace) -> int:
    from ..porting.api import compare
    from ..porting.report import canvas

    if args.plot:
        canvas(args.plot)  # refuse before the work
    options = {name: getattr(args, name) for name in ("precision", "rename", "exhaustive")}
    report = compare(args.port, args.model, cache_dir=args.model_dir, **options)
    print(json.dumps(report.to_dict(), indent=1) if args.json else report)
    if args.plot:
        report.plot(args.plot)
    return 0 if report.ok else 2 if report.first is None else 1
