"""`refimpl serve`"""

import argparse
import ctypes
import logging
import os
import platform
import signal
import socket
import warnings

from ..errors import InputError
from .common import add_model_arguments, load_model, note

M_ARENA_MAX = -8
EXAMPLES = """\
  refimpl serve --model turbo
  REFIMPL_API_KEY=secret refimpl serve --model turbo --host 0.0.0.0"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s; any but loopback needs an API key")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes any that is free")
    add("--api-key", metavar="KEY", help="that clients must send (default: $REFIMPL_API_KEY)")
    add("--max-upload", type=float, default=100, metavar="MB", help="a request's size (default: 100)")
    add("--max-duration", type=float, default=7200, metavar="SECONDS", help="of its audio (default: 7200)")
    add("--max-requests", type=int, default=128, metavar="N", help="running or waiting (default: 128)")


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from ..checks import number
    from ..families import ALIASES

    try:
        import uvicorn

        from ..server.app import App, is_loopback
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing; pip install '.[serve]'") from error
    args.api_key = (args.api_key or os.environ.get("REFIMPL_API_KEY", "")).strip()
    if not args.api_key and not is_loopback(args.host):
        raise InputError(f"--host {args.host} needs an API key: give --api-key, or set REFIMPL_API_KEY")
    for name in ("max_upload", "max_duration", "max_requests"):
        number(name, getattr(args, name), 1)
    if platform.libc_ver()[0] == "glibc":  # or each thread keeps its own freed memory, a gigabyte in all
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    family, host = (socket.AF_INET6, f"[{args.host}]") if ":" in args.host else (socket.AF_INET, args.host)
    with socket.create_server((args.host, int(number("port", args.port, 0, 65535))), family=family) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an ACK
        model = load_model(args, "events")
        # No request waits for the resampler, the tokenizer, the VAD's download or, on a GPU, compilation.
        for vad in (True, False) if model.ops.on_gpu else (True,):
            model.transcribe(np.zeros(8000), sample_rate=8000, vad=vad, temperature=0, progress=False)
        full_name = ALIASES.get(args.model) or os.path.basename(os.path.abspath(args.model))
        app = App(model, [args.model, full_name], args)
        logging.basicConfig(format="refimpl: %(message)s")
        logging.getLogger("python_multipart").setLevel("CRITICAL")  # it quotes the bytes of a bad body
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: app.show_warning(str(message))
        config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, timeout_keep_alive=75)
        server = uvicorn.Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again once it has finished
        note(f"serving {args.model} at http://{host}:{sock.getsockname()[1]}/v1")
        server.run([sock])
