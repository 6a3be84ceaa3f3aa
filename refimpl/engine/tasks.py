"""A call is a `Client` of the scheduler, and submits `Work`: a generator that yields what it needs.

It is sent each answer. The logic for one window of audio so reads from top to bottom, while the scheduler
answers the needs of all clients in shared batches.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from ..errors import BackendError
from .requests import Job, Request

if TYPE_CHECKING:
    from .scheduler import Scheduler


class Batched(NamedTuple):
    """A need that `run` answers for many items at once, such as an encoder pass. Equal `run`s share.

    `run` starts the work. Its answers may be an iterator that waits for them.
    """

    run: Callable[[list[Any]], Iterable[Any]]
    item: Any
    max_batch_size: int


T = TypeVar("T")
Work: TypeAlias = Generator[Request | Batched, Any, T]  # a `Request` is answered with its finished `Job`


@dataclass(eq=False)
class Task(Generic[T]):
    client: "Client"
    work: Work[T]
    need: Request | Batched | None = None  # what it waits for, unless that is a running job
    job: Job | None = None  # its latest
    done: bool = False
    outcome: Any = None  # what the work returned or raised

    def result(self) -> T:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class Client:
    """One call's tasks, of which at most `batch_size` run at once. Closing it abandons them."""

    def __init__(self, scheduler: "Scheduler", batch_size: int, streaming: bool) -> None:
        self.scheduler, self.batch_size, self.streaming = scheduler, batch_size, streaming
        self.queued: deque[Task[Any]] = deque()
        self.started: list[Task[Any]] = []
        self.news, self.closed, self.wakeup = False, False, threading.Condition(scheduler.lock)
        self.seconds = 0.0  # of the model's time that it has had

    def submit(self, work: Work[T], urgent: bool = False) -> Task[T]:
        self.queued.insert(0 if urgent else len(self.queued), task := Task(self, work))
        return task

    @property
    def wants_work(self) -> bool:
        """Whether another task would start at once."""
        return len(self.queued) + len(self.started) < self.batch_size

    def step(self) -> None:
        """Wait until a need of this client's has been answered or, if it is streaming, a token has come."""
        if self.closed:
            raise BackendError("this call began before a fork, and cannot go on in the child")
        self.scheduler.wait_for(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closed = True
        self.scheduler.wait_for(self)  # it frees the rows now, unless another thread is driving
