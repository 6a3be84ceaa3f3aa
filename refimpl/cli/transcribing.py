"""`refimpl transcribe`: the run. All that can be refused is refused before a model is loaded."""

import argparse
import errno
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ..archive import STDIN, Input, claim, gather
from ..archive.outputs import check_writable
from ..audio.ahead import head_start
from ..audio.decoder import fault_in
from ..checks import number, whole
from ..errors import InputError, RefimplError
from ..formats import FORMATS
from ..formats.cues import Layout
from ..formats.writers import WRITERS, clock, spoken
from ..progress import with_progress
from ..registry import open_backend
from ..transcript import Event, Progress, Segment, Transcript
from ..whisper.checks import whisper_options
from . import describe, note
from .common import check_output, load_model
from .transcribe import VOXTRAL

INCREMENT = "temperature_increment_on_fallback"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # every later file would fail too


class Run:
    def __init__(self, args: argparse.Namespace, options: dict[str, Any], layout: dict[str, Any]) -> None:
        self.args, self.options, self.layout = args, options, layout
        output = None if args.output_dir == "-" else args.output_dir
        suffix = os.path.splitext(output or "")[1][1:].lower()
        self.file = Path(output) if output and suffix in FORMATS and not os.path.isdir(output) else None
        kind = args.output_format or (suffix if self.file else "txt")
        if self.file and kind != suffix:
            raise InputError(f"{output}: this file's suffix does not go with -f {kind}")
        self.formats = FORMATS if kind == "all" else (kind,)
        self.folder = "." if output is None and kind == "all" else output
        self.inputs: list[Input] = []
        self.targets: dict[Input, list[Path]] = {}
        self.failures = 0

    def all(self) -> int:
        self.check()
        self.inputs = gather(self.args.audio, self.fail)
        several = len(self.inputs) + self.failures > 1 or any(map(os.path.isdir, self.args.audio))
        if self.file and several:
            raise InputError(f"{self.file}: several inputs need a folder, not one file")
        if self.inputs and self.folder is not None:
            self.plan(Path(self.folder))
        self.drop_leading_faults()
        if self.inputs:
            audios = [sys.stdin.buffer if item.path == STDIN else item.path for item in self.inputs]
            with head_start(audios[0]) as first:  # while the model loads
                events = self.load().events([first, *audios[1:]], **self.options)
                events = with_progress(events, len(audios), self.args.progress)
                (self.print if self.folder is None else self.save)(events, several)
        if several and self.failures:
            note(f"{self.failures} of the inputs failed")
        return 1 if self.failures else 0

    def fail(self, error: Exception, path: str = "") -> None:
        self.failures += 1
        cause = describe(error) if isinstance(error, RefimplError | OSError) else repr(error)
        note(cause if path in cause else f"{path}: {cause}")

    def check(self) -> None:
        args, options = self.args, self.options
        Layout(**self.layout)
        own = {name: options[name] for name in options if name not in VOXTRAL}
        whisper_options(**own)
        self.temperatures()
        for name in options.keys() - own.keys():
            number(name, options[name], 1)
        whole("threads", args.threads or 0, 0)
        if self.layout.get("highlight_words") and options.get("word_timestamps") is False:
            raise InputError("--highlight-words cannot go with --word-timestamps False")
        if args.skip_existing and self.folder is None:
            raise InputError("--skip-existing needs -o DIR")
        if STDIN in args.audio and sys.stdin.isatty():
            raise InputError("-: standard input is a terminal; pipe audio into it")

    def temperatures(self) -> tuple[float, ...]:
        first, step = self.options.get("temperature") or 0.0, getattr(self.args, INCREMENT, 0.2)
        retries = int((1 + 1e-6 - first) / number(INCREMENT, step, 0.01)) if step else 0
        return tuple(round(first + i * (step or 0), 6) for i in range(max(retries, 0) + 1))

    def plan(self, folder: Path) -> None:
        if self.file:
            check_output(str(self.file), [self.file.suffix.lower()], self.inputs[0].path)
            check_writable(self.file.parent)
            named = [[self.file]]
        else:
            named = [[Path(f"{stem}.{kind}") for kind in self.formats] for stem in claim(self.inputs, folder)]
        for item, paths in zip(self.inputs, named):
            resume = self.args.skip_existing and item.path != STDIN
            self.targets[item] = [path for path in paths if not (resume and os.path.exists(path))]
        wanted = [item for item in self.inputs if self.targets[item]]
        if len(wanted) < len(self.inputs):
            note(f"skipping {len(self.inputs) - len(wanted)} of {len(self.inputs)} inputs, already done")
        self.inputs = wanted

    def drop_leading_faults(self) -> None:
        """So that no model is downloaded or loaded unless some input has audio."""
        while self.inputs and os.path.isfile(path := self.inputs[0].path) and path != STDIN:
            if not (fault := fault_in(path)):
                return
            self.fail(fault)
            del self.inputs[0]

    def load(self) -> Any:
        args, options = self.args, self.options
        if args.threads:
            from threadpoolctl import threadpool_limits

            threadpool_limits(args.threads)
        args.dtype = args.dtype or (None if args.fp16 else "float32")
        if args.model is None:
            ops = open_backend(args.backend, args.dtype)
            args.model = "large-v3-turbo" if ops.on_gpu else "base"
            args.backend = ops.name if args.backend == "auto" else args.backend
            note(f"using Whisper {args.model} on {args.backend}; choose another with --model")
        model = load_model(args, "events")
        if hasattr(args, INCREMENT) or (model.has_temperature_fallback and "temperature" in options):
            steps = self.temperatures()
            options["temperature"] = steps if len(steps) > 1 else steps[0]
        # Lines are timed by their words. Voxtral has no word times, and refuses only to highlight.
        laid_out = any(self.layout.values()) and {"srt", "vtt"} & set(self.formats)
        if laid_out and (model.has_word_timestamps or self.layout.get("highlight_words")):
            options.setdefault("word_timestamps", True)
        return model

    def save(self, events: Iterator[Event], several: bool) -> None:
        """Each input's files are written as soon as it ends, so a kill loses only the work in hand."""
        for index, event in events:
            item = self.inputs[index]
            if isinstance(event, Segment):
                self.echo(event, several)
            elif isinstance(event, Exception):
                self.fail(event, shown(item))
            elif isinstance(event, Transcript):
                try:
                    for path in self.targets[item]:
                        event.save(path, **self.layout)
                except OSError as error:
                    if error.errno in NO_ROOM:
                        raise
                    self.fail(error)
                    continue
                if self.args.verbose:
                    note(f"{shown(item)} -> {', '.join(map(str, self.targets[item]))}")

    def print(self, events: Iterator[Event], several: bool) -> None:
        ordered, kind = in_order(events), self.formats[0]
        for item in self.inputs:
            first = next(ordered)
            turn = Turn(chain([first], ordered))
            if kind == "json" or isinstance(first, Exception):
                for segment in turn:
                    self.echo(segment, several)
            else:
                print(f"==> {item.path} <==\n" * several, end="")
                for text in WRITERS[kind](turn, Layout(**self.layout)):
                    print(text, end="", flush=True)
            if isinstance(turn.end, Exception):
                self.fail(turn.end, shown(item))
            elif kind == "json":
                named = {"file": item.path} if several else {}
                print(json.dumps(named | turn.end.to_dict(), ensure_ascii=False), flush=True)
        next(ordered, None)  # lets the engine and the bar finish

    def echo(self, segment: Segment, several: bool) -> None:
        for start, end, text in spoken([segment] if self.args.verbose and not several else []):
            print(f"[{clock(start)} --> {clock(end)}] {text}", file=sys.stderr)


def in_order(events: Iterator[Event]) -> Iterator[Segment | Transcript | Exception]:
    """One input after another. The segments of the first unfinished one do not wait."""
    current, held = 0, defaultdict[int, list[Any]](list)
    for index, event in events:
        if not isinstance(event, Progress):
            held[index].append(event)
        while current in held:
            ready = held.pop(current)
            yield from ready
            current += not isinstance(ready[-1], Segment)


class Turn:
    """One input's share of `in_order`: iterating gives its segments, and then sets `end`."""

    end: Transcript | Exception

    def __init__(self, ordered: Iterator[Segment | Transcript | Exception]) -> None:
        self.ordered = ordered

    def __iter__(self) -> Iterator[Segment]:
        while isinstance(event := next(self.ordered), Segment):
            yield event
        self.end = event


def shown(item: Input) -> str:
    return "<stdin>" if item.path == STDIN else item.path
