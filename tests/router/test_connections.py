"""A client cannot hold a connection for ever, and every refusal is logged and counted.

The HTTP server is real. It has no workers, and its clock moves only when a test moves it.
"""

import logging
import socket
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
from fastapi import Request
from fastapi.responses import StreamingResponse

from splitflash.config.load import load_config
from splitflash.router.api import connections, trimming
from splitflash.router.server import HttpServer
from splitflash.wire import Keys
from tests.support.server import eventually

KEY = b"Authorization: Bearer sesame\r\n"
LIVE = b"GET /live HTTP/1.1\r\n\r\n"
LARGE_REPLY = b"GET /large HTTP/1.1\r\n" + KEY + b"\r\n"
STALLED_UPLOAD = b"POST /scale HTTP/1.1\r\n" + KEY + b"Content-Length: 9\r\n\r\n{"


@pytest.fixture
def router(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("splitflash"), "propagate", True)
    caplog.set_level(logging.INFO, "splitflash")
    monkeypatch.setattr(connections, "_CHECK_INTERVAL_S", 0.005)
    config = load_config(flags={"port": 0, "api_key": "sesame"})
    server = HttpServer(config, Keys.generate(), on_gone=print)
    app = server._uvicorn.config.app
    app.get("/large")(lambda: "a" * 20_000_000)
    tracker = server._state.connections
    clock = SimpleNamespace(now=0.0)
    tracker.clock = lambda: clock.now

    with server, ExitStack() as stack:

        def connect(first_bytes=b""):
            client = socket.create_connection(server._socket.getsockname(), timeout=10)
            client.sendall(first_bytes)
            return stack.enter_context(client)

        def pass_time(seconds):
            """Let the server read what was sent, move its clock, and let it check."""
            time.sleep(0.05)
            clock.now += seconds
            time.sleep(0.05)

        def count(name, **labels):
            labels["model_name"] = config.model
            return tracker.metrics._registry.get_sample_value(f"splitflash:{name}_total", labels)

        http = stack.enter_context(httpx.Client(base_url=server.url, trust_env=False))
        yield SimpleNamespace(
            app=app, http=http, connect=connect, pass_time=pass_time, count=count, tracker=tracker
        )


def read_to_end(client):
    data = bytearray()
    with suppress(ConnectionResetError):
        while part := client.recv(1 << 20):
            data += part
    return bytes(data)


def test_silent_connections_are_closed_and_an_idle_one_is_kept_for_longer(router):
    silent = [router.connect() for _ in range(200)]
    used = router.connect(LIVE)
    assert b" 200 " in used.recv(1000)
    router.pass_time(31)
    assert {read_to_end(client) for client in silent} == {b""}
    assert router.count("connections_dropped", reason="no_request") == 200
    used.sendall(LIVE)
    assert b" 200 " in used.recv(1000)


@pytest.mark.parametrize("is_first_request", [True, False])
def test_trickled_headers_get_408(router, is_first_request):
    client = router.connect()
    if not is_first_request:
        client.sendall(LIVE)
        client.recv(1000)
    for part in (b"GET /live HTTP/1.1\r\n", b"A: b"):
        client.sendall(part)
        eventually(lambda: any(each._is_in_headers for each in list(router.tracker._open)))
        router.pass_time(16)
    assert read_to_end(client).startswith(b"HTTP/1.1 408")
    assert router.count("requests_refused", status="408") == 1


def test_the_rest_of_a_refused_body_cannot_trickle_for_ever(router):
    client = router.connect(b"POST /scale HTTP/1.1\r\nContent-Length: 100\r\n\r\n")
    assert b" 401 " in client.recv(1000)
    for _ in range(2):
        client.sendall(b"a")
        router.pass_time(40)
    read_to_end(client)
    assert router.count("connections_dropped", reason="no_request") == 1


def test_endless_headers_get_431_and_nonsense_gets_400(router):
    endless = router.connect(b"GET /live HTTP/1.1\r\nA: " + b"a" * 70_000)
    assert endless.recv(1000).startswith(b"HTTP/1.1 431")
    assert b"x-request-id" in read_to_end(router.connect(b"nonsense\r\n\r\n"))
    assert router.count("requests_refused", status="431") == 1
    assert router.count("requests_refused", status="400") == 1


def test_a_long_pipeline_ends_its_connection(router):
    assert read_to_end(router.connect(LIVE * 400)).count(b" 200 ") == 400


@pytest.mark.parametrize("comes_later", [False, True])
def test_a_request_hears_of_a_hang_up_although_another_is_pipelined_behind_it(router, comes_later):
    messages = []

    @router.app.get("/wait")
    async def wait(request: Request):
        for _ in range(2):
            messages.append((await request.receive())["type"])

    requests = b"GET /wait HTTP/1.1\r\n" + KEY + b"\r\n"
    client = router.connect(requests if comes_later else LIVE + requests + LIVE)
    eventually(lambda: messages)
    if comes_later:
        client.sendall(LIVE)
    client.close()
    eventually(lambda: len(messages) == 2)
    assert messages == ["http.request", "http.disconnect"]


def test_an_http_1_0_client_gets_no_chunks(router):
    router.app.get("/pieces")(lambda: StreamingResponse([b"one", b"two"]))
    reply = read_to_end(router.connect(b"GET /pieces HTTP/1.0\r\n" + KEY + b"\r\n"))
    headers, _, body = reply.partition(b"\r\n\r\n")
    assert b"chunked" not in headers
    assert body == b"onetwo"
    assert b"content-length: 0" in read_to_end(router.connect(b"GET /live HTTP/1.0\r\n\r\n"))


def test_a_fault_in_one_check_does_not_end_the_deadlines_of_other_connections(router, caplog):
    router.connect()
    (faulty,) = eventually(lambda: list(router.tracker._open))
    silent = router.connect()
    eventually(lambda: len(router.tracker._open) == 2)
    faulty.check_deadlines = lambda: 1 / 0
    router.pass_time(31)
    assert read_to_end(silent) == b""
    assert caplog.text.count("ZeroDivisionError") == 1


def test_a_client_that_never_reads_is_dropped_and_a_slow_one_is_not(router, caplog):
    never = router.connect(LARGE_REPLY)
    slow = router.connect(LARGE_REPLY)
    eventually(lambda: sum(each._num_unread_bytes > 0 for each in list(router.tracker._open)) == 2)
    while not router.count("connections_dropped", reason="reply_unread"):
        assert router.tracker.clock() < 300
        for _ in range(8):
            slow.recv(1 << 16)
        router.pass_time(10)
    assert len(read_to_end(never)) < 20_000_000
    assert router.count("connections_dropped", reason="reply_unread") == 1
    assert "does not read the reply" in caplog.text


@pytest.mark.parametrize("first_bytes", [b"", STALLED_UPLOAD, LIVE], ids=["new", "stalled", "used"])
def test_waiting_connections_make_room_when_files_run_short(
    router, monkeypatch, caplog, first_bytes
):
    monkeypatch.setattr(connections, "_max_open_files", lambda: 100)
    monkeypatch.setattr(connections, "_CHECK_INTERVAL_S", 1000)
    for _ in range(110):
        client = router.connect(first_bytes)
        if first_bytes == LIVE:
            client.recv(1000)
    assert router.http.get("/nowhere").status_code == 401
    assert router.count("connections_dropped", reason="open_files") == 111 - 75
    assert caplog.text.count("Open files are running short") == 1


def test_only_the_probes_answer_while_replies_hold_every_file(router, monkeypatch):
    monkeypatch.setattr(connections, "_max_open_files", lambda: 2)
    monkeypatch.setattr(connections, "_NUM_SPARED_CONNECTIONS", 1)
    router.connect(LARGE_REPLY).recv(1)
    assert router.http.get("/live").status_code == 200
    assert "too many connections" in router.http.get("/status").text


def test_a_refusal_is_logged_on_one_line_with_its_id_and_counted(router, caplog):
    key = {"Authorization": "Bearer sesame"}
    responses = [
        router.http.get("/status", headers={"X-Request-Id": "mine"}),
        router.http.get("/a%0A12:00:00 ERROR forged%1B", headers=key | {"X-Request-Id": "a b"}),
        router.http.get("/v1/completions", headers=key),
        router.http.post("/scale", headers=key, json={"a\nb": 1}),
        router.http.post("/v1/completions", headers=key),
    ]
    assert router.http.get("/health").status_code == 503  # This is an answer, and no refusal.
    assert [response.status_code for response in responses] == [401, 404, 405, 400, 503]
    assert responses[0].headers["x-request-id"] == "mine"
    lines = [record.getMessage() for record in caplog.records if "refusals" in record.name]
    for response, line in zip(responses, lines, strict=True):
        assert line.startswith(f"[{response.headers['x-request-id']}] refused")
        assert f"with {response.status_code}" in line
        assert line.isprintable()
        assert router.count("requests_refused", status=str(response.status_code)) == 1


def test_a_fault_of_ours_is_counted_and_its_response_has_the_id(router):
    router.app.get("/fault")(lambda: 1 / 0)
    headers = {"Authorization": "Bearer sesame", "X-Request-Id": "mine"}
    response = router.http.get("/fault", headers=headers)
    assert (response.status_code, response.headers.get("x-request-id")) == (500, "mine")
    assert response.json()["error"]["type"] == "server_error"
    assert router.count("requests_refused", status="500") == 1


def test_the_heap_is_trimmed_after_a_post(router, monkeypatch):
    trims = []
    monkeypatch.setattr(trimming, "_TRIM_DELAY_S", 0)
    monkeypatch.setattr(trimming, "trim_heap", lambda: trims.append(1))
    router.http.get("/live")
    router.http.post("/scale", headers={"Authorization": "Bearer sesame"}, content=b"{")
    assert eventually(lambda: trims) == [1]
