"""`refimpl transcribe`: the run. All that can be refused is refused before a model is loaded."""

import argparse
import errno
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..archive import STDIN, Input, Outputs, gather
from ..archive.outputs import check_writable
from ..audio.ahead import head_start
from ..audio.decoder import fault_in
from ..checks import number
from ..errors import InputError
from ..formats import FORMATS
from ..formats.cues import Layout
from ..formats.writers import WRITERS, clock, spoken
from ..output import printable
from ..progress import with_progress
from ..registry import open_backend
from ..transcript import Event, Segment, Transcript
from .common import check_output, describe, load_model, note

INCREMENT = "temperature_increment_on_fallback"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # every later file would fail too
FILE_SUFFIX = re.compile(r"[a-z][a-z0-9]{2,7}|md")  # not those of out.v2, run.2025 or base.en


class Run:
    def __init__(self, args: argparse.Namespace, options: dict[str, Any], layout: dict[str, Any]) -> None:
        self.args, self.options, self.failures = args, options, 0
        self.layout = {"cue_per_segment": options.get("sequential", False)} | layout
        Layout(**self.layout)
        output = None if args.output_dir == "-" else args.output_dir
        suffix = "" if not output or os.path.isdir(output) else os.path.splitext(output)[1][1:].lower()
        self.file = args.output_dir if FILE_SUFFIX.fullmatch(suffix) else None
        if self.file and suffix not in FORMATS:
            raise InputError(f"{output}: the formats are {', '.join(FORMATS)}; for a folder, end with /")
        kind = args.output_format or (suffix if self.file else "txt")
        if self.file and kind != suffix:
            raise InputError(f"{output}: this file's suffix does not go with -f {kind}")
        self.folder = "." if output is None and kind == "all" else output
        if args.skip_existing and self.folder is None:
            raise InputError("--skip-existing needs -o DIR")
        self.formats: tuple[str, ...] = FORMATS if kind == "all" else (kind,)
        step, first = getattr(args, INCREMENT, 0.2) or 0, options.get("temperature") or 0.0
        retries = int((1 + 1e-6 - first) / number(INCREMENT, step, 0.01)) if step and first < 1 else 0
        self.temperatures = tuple(round(first + i * step, 6) for i in range(retries + 1))

    def all(self) -> int:
        inputs = gather(self.args.audio, self.fail)
        self.several = len(inputs) + self.failures > 1 or any(map(os.path.isdir, self.args.audio))
        if self.file and self.several:
            raise InputError(f"{self.file}: several inputs need a folder, not one file")
        if inputs and self.folder is not None:
            inputs = self.plan(inputs, Path(self.folder))
        # No model is downloaded or loaded unless some input has audio.
        while inputs and os.path.isfile(path := inputs[0].path) and path != STDIN and (bad := fault_in(path)):
            self.fail(bad)
            del inputs[0]
        if audios := [sys.stdin.buffer if item.path == STDIN else item.path for item in inputs]:
            with head_start(audios[0]) as first:  # while the model loads
                events = self.load().events([first, *audios[1:]], **self.options)
                self.deliver(inputs, with_progress(events, len(audios), self.args.progress))
        if self.several and self.failures:
            note(f"{self.failures} of the inputs failed")
        return 1 if self.failures else 0

    def fail(self, error: Exception, path: str = "") -> None:
        self.failures += 1
        note(cause if path in (cause := describe(error)) else f"{path}: {cause}")

    def plan(self, inputs: list[Input], folder: Path) -> list[Input]:
        """The inputs that are still to do."""
        if self.file:
            check_writable(folder.parent)
            done = {inputs[0]: self.formats} if folder.exists() and inputs[0].path != STDIN else {}
        else:
            self.outputs = Outputs(inputs, folder)
            done = {i: tuple(f for f in self.formats if self.outputs.is_done(i, f)) for i in inputs}
        self.done = done if self.args.skip_existing else {}
        wanted = [item for item in inputs if self.done.get(item) != self.formats]
        if len(wanted) < len(inputs):
            note(f"skipping {len(inputs) - len(wanted)} of {len(inputs)} inputs, already done")
        elif self.file:
            check_output(self.file, [folder.suffix.lower()], inputs[0].path, overwrite=self.args.overwrite)
        return wanted

    def load(self) -> Any:
        args, options = self.args, self.options
        args.dtype = args.dtype or (None if args.fp16 else "float32")
        if args.model is None:
            ops = open_backend(args.backend, args.dtype)
            args.model = "large-v3-turbo" if ops.on_gpu else "base"
            args.backend = ops.name if args.backend == "auto" else args.backend
            note(f"using Whisper {args.model} on {args.backend}; choose another with --model")
        model = load_model(args, "events")
        if hasattr(args, INCREMENT) or (model.has_temperature_fallback and "temperature" in options):
            options["temperature"] = self.temperatures if self.temperatures[1:] else self.temperatures[0]
        whole_segments = Layout(**self.layout) == Layout(cue_per_segment=True)
        can_time = model.has_word_timestamps or self.layout.get("highlight_words")  # which others then refuse
        if {"srt", "vtt"} & set(self.formats) and can_time and not whole_segments:
            options.setdefault("word_timestamps", True)
        return model

    def deliver(self, inputs: list[Input], events: Iterator[Event]) -> None:
        """One input's text is printed as it comes, unless its format needs the whole transcript."""
        kind = self.formats[0]
        piecewise = kind in ("txt", "tsv") or (kind != "json" and self.layout["cue_per_segment"])
        if self.folder is None and not self.several and piecewise:
            for text in WRITERS[kind](self.segments(inputs, events, False), Layout(**self.layout)):
                print(text, end="", flush=True)
            return
        for start, end, text in spoken(self.segments(inputs, events, self.folder is None)):
            if self.args.verbose and not self.several:
                print(f"[{clock(start)} --> {clock(end)}] {text}", file=sys.stderr)

    def segments(self, inputs: list[Input], events: Iterator[Event], prints: bool) -> Iterator[Segment]:
        """Yields the segments. Meanwhile each transcript is saved at once, or printed in input order."""
        turn, finished = 0, dict[int, Transcript | Exception]()
        for index, event in events:
            if isinstance(event, Segment):
                yield event
            elif isinstance(event, Exception):
                self.fail(event, inputs[index].name)
            elif isinstance(event, Transcript) and self.folder is not None:
                self.save(inputs[index], event)
            if prints and isinstance(event, Transcript | Exception):
                finished[index] = event
            while turn in finished:
                if isinstance(result := finished.pop(turn), Transcript):
                    if self.several and self.formats == ("json",):
                        result["file"] = inputs[turn].path
                    elif self.several:
                        print(f"==> {printable(inputs[turn].path)} <==")
                    print(result.render(self.formats[0], **self.layout), end="", flush=True)
                turn += 1

    def save(self, item: Input, result: Transcript) -> None:
        paths = [self.file] if self.file else []
        try:
            if self.file:
                result.save(self.file, **self.layout)
            for kind in (f for f in self.formats if not self.file and f not in self.done.get(item, ())):
                text = result.render(kind, **self.layout)
                paths.append(self.outputs.write(item, kind, text, self.args.overwrite))
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            return self.fail(error)
        if self.args.verbose:
            note(f"{item.name} -> {', '.join(map(str, paths))}")
