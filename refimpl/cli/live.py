"""`refimpl transcribe - --live`: a pipe that stays open."""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from ..archive import STDIN, gather
from ..audio import Recording
from ..errors import InputError
from ..output import printable
from ..transcript import Event, Segment, Transcript, plain
from .transcribing import Run

FLUSH = 0.5  # seconds. Ctrl-C reaches the recorder too, which then writes what it still holds.


class LiveRun(Run):
    status = 0

    def all(self) -> int:
        if not self.args.live or self.args.audio != [STDIN]:
            raise InputError("--live reads standard input alone, given as -, and --raw goes with it")
        if self.options.get("sequential") or (self.folder is None and self.layout.get("max_line_count")):
            raise InputError("--sequential and --max-line-count wait for later speech, so they are not live")
        inputs, self.several = gather([STDIN], self.fail), False
        if self.folder is None:
            self.layout["cue_per_segment"] = True
        else:
            self.plan(inputs, Path(self.folder))
        with Recording(self.interruptible_stdin(), live=True, raw=self.args.raw) as recording:
            events = with_partial_transcript(self.load().events([recording], **self.options))
            if self.folder is None and self.formats == ("json",):
                for segment in self.segments(inputs, events, False):
                    print(printable(json.dumps(plain(segment), ensure_ascii=False)), flush=True)
            else:
                self.deliver(inputs, events)
        return 1 if self.failures else self.status

    def interruptible_stdin(self) -> SimpleNamespace:
        """A copy of standard input, which a first Ctrl-C or SIGTERM ends as if the pipe had closed."""
        reader, writer = socket.socketpair()

        def copy() -> None:
            with suppress(OSError), writer:
                while data := os.read(sys.stdin.fileno(), 1 << 16):
                    writer.sendall(data)

        def end() -> None:
            with suppress(OSError):
                writer.shutdown(socket.SHUT_WR)

        def interrupt(number: int, _: object) -> None:
            self.status = 128 + number
            signal.signal(number, signal.SIG_DFL)  # a second one ends the command at once
            threading.Timer(FLUSH, end).start()

        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, interrupt)
        threading.Thread(target=copy, daemon=True).start()
        return SimpleNamespace(name="<stdin>", read=reader.recv)


def with_partial_transcript(events: Iterator[Event]) -> Iterator[Event]:
    """A live input cannot be read again, so what came before a failure is saved all the same."""
    done: list[Segment] = []
    for index, event in events:
        yield index, event
        if isinstance(event, Segment):
            done.append(event)
        elif isinstance(event, Exception) and done:
            yield (
                index,
                Transcript("".join(s.text for s in done), done, done[0].language, done[-1].end),
            )
