"""The scheduler, which shares one model among all its callers.

There is no thread of the scheduler's own. One of the waiting callers drives it for all, and the others
sleep until there is news for them. So nothing in a call that is made alone depends on timing.

A GPU works while the host goes on. So every pass that can be started is started before the answers of an
earlier one are waited for, and the tasks that get those answers run while the later passes do.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..backend import Ops
from ..errors import BackendError, InputError
from .batch import Batch
from .batches import Batches
from .network import Network
from .requests import Job, Request
from .tasks import Batched, Client, Task

MAX_RUNNING = 64  # requests of all clients together, unless one client asks for more
SLACK, SLACK_ON_GPU = 1.0, 0.05  # seconds by which one client's share of time may run ahead of another's


class Scheduler:
    def __init__(self, ops: Ops, net: Network) -> None:
        self.ops, self.net = ops, net
        self.clients: list[Client] = []
        self.reset()
        SCHEDULERS.add(self)

    def reset(self) -> None:
        """A forked child has none of the threads that were calling, so it starts with no clients."""
        for client in self.clients:
            client.closed = True
        self.clients, self.batches, self.running = [], Batches(self.ops, self.net), dict[Job, Task[Any]]()
        self.in_flight: deque[tuple[list[Task[Any]], Iterable[Any]]] = deque()  # passes, and their answers
        self.lock = threading.RLock()  # guards `clients`, `sleeping` and `driver`; the driver owns the rest
        self.sleeping: list[Client] = []
        self.driver: object = None
        self.clock = 0.0  # the least `seconds` of any busy client

    def client(self, batch_size: int, streaming: bool = False) -> Client:
        with self.lock:
            self.clients = [*self.clients, client := Client(self, batch_size, streaming)]
        return client

    def spare_memory(self) -> int:
        """Bytes for KV caches. A GPU's free memory leaves out those that exist, so they are added."""
        return self.ops.spare_memory() + self.ops.on_gpu * sum(b.cache.nbytes for b in self.batches.all)

    # Taking turns to drive.

    def wait_for(self, client: Client) -> None:
        def waiting() -> bool:
            return not (client.news or client.closed) and bool(client.queued or client.started)

        me = object()
        try:
            with self.lock:
                while self.driver and waiting():
                    self.sleeping.append(client)
                    try:
                        client.wakeup.wait()
                    finally:
                        self.sleeping.remove(client)
                self.driver = self.driver or me
            while self.driver is me and (waiting() or any(other.closed for other in self.clients)):
                self.remove_closed()
                if waiting():
                    self.step()
        finally:
            with self.lock:
                client.news, self.driver = False, None if self.driver is me else self.driver
                if self.sleeping and not self.driver:
                    self.sleeping[0].wakeup.notify()

    def tell(self, client: Client) -> None:
        with self.lock:
            client.news = True
            client.wakeup.notify()

    def remove_closed(self) -> None:
        if closed := [client for client in self.clients if client.closed]:
            with self.ops.active():
                for job in [job for job, task in self.running.items() if task.client in closed]:
                    self.batches.release(job)
                    del self.running[job]
                with self.lock:
                    self.clients = [client for client in self.clients if client not in closed]
                if not self.clients:
                    self.in_flight.clear()
                    self.batches.rest()

    # One step of everybody's work.

    def step(self) -> None:
        """Serve the client that has had the least time, so that a short call is not held by a long one."""
        busy = [client for client in self.clients if client.queued or client.started]
        for client in busy:
            client.seconds = max(client.seconds, self.clock)  # being new or idle earns no credit
        busy.sort(key=lambda client: client.seconds)
        self.clock, start = busy[0].seconds, time.perf_counter()
        decoding = list(self.running.values())
        if self.ops.on_gpu:  # its rows take a burst of steps while the host sees to everything else
            with self.decoding():
                served = [*decoding, *self.serve(busy)]
        elif not (served := self.serve(busy)):
            with self.decoding():
                served = decoding
        for client in {task.client for task in served} or {busy[0]}:
            client.seconds += time.perf_counter() - start

    def serve(self, busy: Sequence[Client]) -> list[Task[Any]]:
        """Start passes, and answer the oldest. With none to do, prefill. Gives the tasks that it served."""
        waiting = [task for client in busy for task in self.waiting_tasks(client)]
        # Clients that are nearly level all finish their encoder passes first, and so decode as one batch.
        slack = SLACK_ON_GPU if self.ops.on_gpu else SLACK
        first = [task for task in waiting if task.client.seconds <= self.clock + slack]
        while served := self.next_pass(first, waiting):
            try:
                self.in_flight.append((served, self.run_batched(served)))
            except Exception:
                self.isolated(self.run_batched, served)
                return served
        if self.in_flight:
            served, answers = self.in_flight.popleft()
            self.isolated(self.run_batched, served, answers)
        elif served := self.admissible([task for task in waiting if isinstance(task.need, Request)]):
            self.isolated(self.prefill, served)
        return served

    def next_pass(self, first: Sequence[Task[Any]], waiting: Sequence[Task[Any]]) -> list[Task[Any]]:
        """The tasks for a pass that one of `first` needs. It must be full if its like is in flight."""
        flying = {task: task.need for tasks, _ in self.in_flight for task in tasks}
        busy = {need.run for need in flying.values() if isinstance(need, Batched)}
        kinds: dict[object, list[Task[Any]]] = {}
        for task in waiting if len(self.in_flight) < self.ops.passes_in_flight else ():
            if isinstance(task.need, Batched) and task not in flying:
                kinds.setdefault(task.need.run, []).append(task)
        for need in (task.need for task in first):
            if isinstance(need, Batched) and need.run in kinds:
                same = kinds[need.run]
                if len(same) >= need.max_batch_size or need.run not in busy:
                    return same[: need.max_batch_size]
        return []

    def waiting_tasks(self, client: Client) -> list[Task[Any]]:
        """A refill waits until a quarter of the client's batch is free, so that it is a batch itself."""
        size = min(len(client.started) + len(client.queued), client.batch_size)
        if 4 * sum(task.need is None for task in client.started) > 3 * size:
            return []
        while client.queued and len(client.started) < client.batch_size:
            client.started.append(client.queued[0])
            self.resume(client.queued.popleft(), None)
        return [task for task in client.started if task.need is not None]

    def admissible(self, tasks: Sequence[Task[Any]]) -> list[Task[Any]]:
        """The requests that there is memory for. A client that is alone has sized its own batch."""
        if not tasks or len({task.client for task in [*tasks, *self.running.values()]}) == 1:
            return list(tasks)
        jobs = [*self.running, *(Job(task.need) for task in tasks if isinstance(task.need, Request))]
        sizes = [
            self.net.cache_bytes(self.ops, self.batches.capacity_for(j), j.request.num_rows) for j in jobs
        ]
        taken, admitted = sizes[: len(self.running)], []
        budget, most = self.spare_memory(), max(MAX_RUNNING, *(c.batch_size + 1 for c in self.clients))
        for task, size in zip(tasks, sizes[len(self.running) :]):
            # The largest is not counted, so one long request neither waits for ever nor keeps others out.
            if len(taken) < most and sum(taken) + size - max([size, *taken]) <= budget:
                taken.append(size)
                admitted.append(task)
        return admitted

    def isolated(
        self,
        serve: Callable[[Sequence[Task[Any]]], Iterable[Any]],
        tasks: Sequence[Task[Any]],
        started: Iterable[Any] | None = None,
    ) -> None:
        """If a batch fails, its tasks are tried one by one, so that only the one at fault fails."""
        try:
            answers = list(serve(tasks) if started is None else started)
        except Exception as error:
            if len(tasks) == 1:
                self.resume(tasks[0], None, error)
                return
            answers = None
        for i, task in enumerate(tasks):
            if answers is None:
                self.isolated(serve, [task])
            elif isinstance(task.need, Batched):
                self.resume(task, answers[i])
        self.finish_jobs()

    def run_batched(self, tasks: Sequence[Task[Any]]) -> Iterable[Any]:
        needs = [task.need for task in tasks if isinstance(task.need, Batched)]
        return needs[0].run([need.item for need in needs])

    def prefill(self, tasks: Sequence[Task[Any]]) -> list[Job]:
        jobs = [Job(task.need) for task in tasks if isinstance(task.need, Request)]
        for job in jobs:  # a kernel would write past the cache without a word
            if job.request.max_length > self.net.context:
                raise InputError(
                    f"{job.request.max_new_tokens} new tokens pass the context of {self.net.context}"
                )
        with self.ops.active():
            try:
                self.batches.add(jobs)
            except BaseException:
                for job in jobs:
                    job.error = BackendError("the prefill failed")
                    self.batches.release(job)
                raise
        for task, job in zip(tasks, jobs):
            task.need, task.job, self.running[job] = None, job, task
        return jobs

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Start a burst of steps for each batch, and record it after the body of the `with`."""
        bursts: list[tuple[Batch, Callable[[], None]]] = []
        try:
            for batch in self.batches.running:
                with self.failing_alone(batch):
                    self.batches.make_room(batch)
                    if any(job.live for job in batch.jobs) and not any(job.error for job in batch.jobs):
                        bursts.append((batch, batch.step()))
            self.finish_jobs()  # a GPU's, from the burst before
            yield
            for batch, collect in bursts:
                with self.failing_alone(batch):
                    collect()
        except BaseException:  # a Ctrl-C may leave a step half recorded, so the requests start again
            with self.ops.active():
                for job in list(self.running):
                    self.running.pop(job).need = job.request
                    self.batches.release(job)
            raise
        can_wait = self.ops.on_gpu and any(job.live for job in self.running)
        if not can_wait or any(job.error or task.client.streaming for job, task in self.running.items()):
            self.finish_jobs()

    @contextmanager
    def failing_alone(self, batch: Batch) -> Iterator[None]:
        try:
            with self.ops.active():
                yield
        except Exception as error:
            for job in batch.jobs:
                job.error = error

    def finish_jobs(self) -> None:
        for job, task in list(self.running.items()):
            if job.error or not job.live:
                with self.ops.active():
                    self.batches.release(job)
                self.resume(self.running.pop(job), job, job.error)
            elif task.client.streaming:
                self.tell(task.client)

    def resume(self, task: Task[Any], answer: object, error: Exception | None = None) -> None:
        """Run a task's work up to its next need."""
        task.need, task.outcome = None, BackendError("the work was interrupted in another thread")
        try:
            task.need = task.work.throw(error) if error else task.work.send(answer)
        except StopIteration as stop:
            task.outcome = stop.value
        except Exception as failure:
            task.outcome = failure
        finally:
            if task.need is None:
                task.done = True
                task.client.started.remove(task)
            if task.done or answer is not None:
                self.tell(task.client)


SCHEDULERS: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def after_fork() -> None:
    for scheduler in list(SCHEDULERS):
        scheduler.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
