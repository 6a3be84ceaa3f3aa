"""Who may connect, how many at once, and how the server ends."""

import asyncio
import json
import signal
import socket
from argparse import Namespace
from types import SimpleNamespace

import pytest

from refimpl.cli import main
from refimpl.server import call
from refimpl.server.app import App

CHAT = "/v1/chat/completions"


def question(**options):
    return json.dumps({"model": "checkpoint", "messages": [{"role": "user", "content": "Hello"}], **options})


def test_models_and_health(whisper):
    status, body = whisper.ask("/v1/models")
    assert (status, body["object"]) == (200, "list")
    assert [card["id"] for card in body["data"]][:3] == ["tiny", "openai/whisper-tiny", "whisper-1"]
    card = whisper.client.models.retrieve("openai/whisper-tiny").to_dict()
    assert card == body["data"][1] and set(card) == {"id", "object", "created", "owned_by"}
    assert whisper.ask("/health") == (200, {"status": "ok", "requests": 0})
    assert whisper.ask("/v1/audio/speech", b"{}")[1]["error"]["code"] == "unknown_url"


@pytest.mark.parametrize(
    "host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "example.invalid", "localhost.invalid"]
)
def test_any_address_but_loopback_needs_a_key(host, monkeypatch, capsys):
    monkeypatch.setenv("REFIMPL_API_KEY", " ")
    asked = []

    def create_server(address, **_):
        asked.append(address)
        raise OSError("no socket is opened")

    monkeypatch.setattr(socket, "create_server", create_server)
    assert main(["serve", "-m", "tiny", "--host", host]) == 1
    assert "needs an API key" in capsys.readouterr().err and not asked
    main(["serve", "-m", "tiny", "--host", host, "--api-key", "sesame"])
    assert asked == [(host, 8000)]


def test_a_busy_port_is_one_line(whisper, capsys):
    assert main(["serve", "-m", "no/such-model", "--port", str(whisper.port)]) == 1
    assert "Address already in use" in capsys.readouterr().err


def test_the_key(voxtral):
    for given in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Bearer s\xe9same"):
        for path, body in (("/v1/models", None), (CHAT, question())):
            status, answer = voxtral.ask(path, body, Authorization=given)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert voxtral.ask("/health", Authorization="")[0] == 200
    assert voxtral.ask("/v1/models", Host="example.invalid", Origin="null")[0] == 200
    assert "sesame" not in voxtral.log.read_text()


def test_without_a_key_web_pages_are_refused(whisper):
    for headers in (
        {"Origin": "https://example.invalid"},
        {"Origin": "null"},
        {"Host": "example.invalid:8000"},
        {"Host": "a_b!.invalid"},
    ):
        assert whisper.ask("/v1/audio/transcriptions", b"", **headers)[0] == 403
    for host in ("localhost", "localhost:8000", "[::1]:8000"):
        assert whisper.ask("/v1/models", Host=host)[0] == 200


def test_a_full_queue_refuses_until_clients_leave(voxtral):
    connections = [voxtral.begin(CHAT, question(stream=stream)) for stream in (True, False)]
    with connections[0].getresponse() as stream:
        assert stream.readline().startswith(b"data: ")
        voxtral.wait_for_requests(2)
        status, body = voxtral.ask(CHAT, question(max_tokens=1))
        assert (status, body["error"]["code"]) == (429, "rate_limit_exceeded")
    for connection in connections:
        connection.close()
    voxtral.wait_for_requests(0)
    assert voxtral.ask(CHAT, question(max_tokens=1))[0] == 200


def test_sigterm_finishes_what_is_running(serve, checkpoint):
    with serve(checkpoint) as server:
        whole, streamed = (server.begin(CHAT, question(max_tokens=300, stream=s)) for s in (False, True))
        server.wait_for_requests(2)
        server.process.send_signal(signal.SIGTERM)
        assert json.load(whole.getresponse())["usage"]["completion_tokens"] == 300
        assert streamed.getresponse().read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(30) == 0 and server.log.read_text().endswith("/v1\n")


def in_process(model, parts):
    """The status and the body that a request gets, whose own body is `parts` and then silence."""
    app = App(model, ["checkpoint"], Namespace(max_requests=1, max_upload=1, max_duration=1, api_key=""))
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [(b"host", b"localhost")]}
    sent = []

    async def receive():
        return {"type": "http.request", **parts.pop(0)} if parts else await asyncio.Future()

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, receive, send))
    assert not app.calls
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:]).decode()


def test_a_stalled_upload_gives_up_its_place(monkeypatch):
    monkeypatch.setattr(call, "STALL", 0.01)
    assert in_process(None, [{"body": b"{", "more_body": True}])[0] == 400


@pytest.mark.parametrize(("stream", "status"), [(False, 500), (True, 200)])
def test_a_failure_midway_is_reported_without_its_text(stream, status, caplog):
    def chat(*_, **__):
        yield "So far"
        raise KeyError("private")

    got, body = in_process(SimpleNamespace(chat=chat), [{"body": question(stream=stream).encode()}])
    assert (got, json.loads(body.split("data: ")[-1])["error"]["type"]) == (status, "server_error")
    assert "KeyError" in caplog.text and "private" not in caplog.text + body
