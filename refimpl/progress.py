"""Progress bars. With `show=None`, one appears only in a terminal, and after a second."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .transcript import Event, Progress, Segment

LAYOUT = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} {unit} [{elapsed}<{remaining}]"


def is_shown(show: bool | None) -> bool:
    return bool(sys.stderr and sys.stderr.isatty() if show is None else show)


@contextmanager
def counting(total: int, unit: str, show: bool | None) -> Iterator[Callable[[int], object]]:
    """Yields a function to tell how much is done."""
    if not is_shown(show):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=f" {unit}", delay=0 if show else 1, leave=bool(show)) as bar:
        yield lambda done: bar.update(done - bar.n)


def with_progress(events: Iterator[Event], count: int | None, show: bool | None) -> Iterator[Event]:
    """Counts seconds for one input and files for `count`."""
    if not is_shown(show):
        yield from events
        return
    from tqdm import tqdm

    finished, running = 0, dict[int, float]()
    with tqdm(
        total=count,
        unit="s" if count == 1 else "files",
        bar_format=LAYOUT if count else "{n:.0f} {unit} [{elapsed}]",
        delay=0 if show else 1,
        leave=False,
        miniters=0,
        smoothing=0,  # batches finish in bursts
    ) as bar:
        for index, event in events:
            if isinstance(event, Progress):
                running[index] = min(event.done / event.duration, 1) if event.duration else 1
                if count == 1:
                    bar.total = event.duration or 1
            elif not isinstance(event, Segment):
                finished += 1
                running.pop(index, None)
            done = (finished + sum(running.values())) * (bar.total if count == 1 else 1)
            bar.update(min(done, bar.total or done) - bar.n)
            # Whoever takes a segment or a result may print it, so the bar makes way.
            makes_way = not isinstance(event, Progress) and bar.format_dict["elapsed"] >= bar.delay
            if makes_way:
                bar.clear()
            yield index, event
            if makes_way:
                bar.refresh()
        bar.clear()
