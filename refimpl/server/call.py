"""One request: its body comes in, its work runs on a thread, and its answer goes out."""

import asyncio
import json
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

STALL = 30  # seconds after which a silent upload counts as abandoned
Body: TypeAlias = dict[str, Any] | str


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.fields = status, {"message": message, "type": kind, "param": param, "code": code}


class Call:
    def __init__(self, scope: Scope, receive: Receive, send: Send, megabytes: float) -> None:
        self.name, self.warnings = f"req_{secrets.token_hex(12)}", list[str]()
        self.request, self.receive, self.send = Request(scope, self.limited_part), receive, send
        self.megabytes, self.received, self.more_body = megabytes, 0, True
        self.loop, self.events = asyncio.get_running_loop(), asyncio.Queue[Body | None]()
        self.streaming = self.cancelled = False

    async def limited_part(self) -> Message:
        if int(self.request.headers.get("content-length", 0)) <= 1e6 * self.megabytes:
            part = await self.next_part()
            if self.received <= 1e6 * self.megabytes:
                return part
        raise ApiError(413, f"the request is larger than the limit of {self.megabytes:g} MB")

    async def next_part(self) -> Message:
        try:
            part = await asyncio.wait_for(self.receive(), STALL)
        except TimeoutError:
            part = {"type": "http.disconnect"}
        self.received += len(part.get("body", b""))
        self.more_body = bool(part.get("more_body"))
        return part

    async def run(self, threads: Executor, work: Callable[..., Body], *arguments: Any) -> Body:
        """Streams what the work emits. What it returns is the whole answer, or a stream's last event."""

        def on_thread() -> Body:
            threading.current_thread().name = self.name  # by which its warnings are told apart
            return work(self, *arguments)

        result = self.loop.run_in_executor(threads, on_thread)
        result.add_done_callback(lambda _: self.events.put_nowait(None))
        leaving = asyncio.ensure_future(self.receive())  # after the body, only a disconnection can come
        leaving.add_done_callback(lambda _: setattr(self, "cancelled", True))
        while (event := await self.events.get()) is not None:
            await self.send_event(event)
        return result.result()

    def emit(self, event: Body | None = None) -> None:
        """For the work's thread: stop if the client has left, and stream the event if there is one."""
        if self.cancelled:
            raise ClientDisconnect
        if event:
            self.loop.call_soon_threadsafe(self.events.put_nowait, event)

    async def send_event(self, event: Body) -> None:
        if not self.streaming:
            self.streaming = True
            await self.start(200, {"content-type": "text/event-stream", "cache-control": "no-cache"})
        await self.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

    async def finish(self, status: int, body: Body) -> None:
        if self.streaming:
            await self.send_event(body)
        else:
            kind = "text/plain; charset=utf-8" if isinstance(body, str) else "application/json"
            data = (body if isinstance(body, str) else json.dumps(body)).encode()
            await self.start(status, {"content-type": kind, "content-length": str(len(data))})
            await self.write(data)
        while self.more_body:  # or a client that is still sending sees a reset, and not why it was refused
            await self.next_part()
        await self.write(b"", more=False)

    async def start(self, status: int, headers: dict[str, str]) -> None:
        headers |= {"x-request-id": self.name, "x-warnings": json.dumps(self.warnings[:10])}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, data: bytes, more: bool = True) -> None:
        await self.send({"type": "http.response.body", "body": data, "more_body": more})
