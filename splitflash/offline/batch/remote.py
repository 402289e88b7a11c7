"""This module answers a batch's lines by sending them to a running server."""

import itertools
import json
import queue
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from splitflash.client import Client
from splitflash.errors import SetupError
from splitflash.offline.batch.input_file import InputLine
from splitflash.offline.batch.output_file import Response
from splitflash.router.protocol.errors import ApiError

# This is twice what one decode worker runs at a time by default.
_DEFAULT_CONCURRENCY = 128
# A reply comes whole, so this has to cover the wait in the server's queue and all the decoding.
_REPLY_TIMEOUT_S = 3600
_BUSY_TIMEOUT_S = 600
_BUSY_RETRY_INTERVAL_S = 1
# These say that the server is full, starting or stopping, and nothing about the request.
_BUSY_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class RemoteBackend:
    """Keeps a number of requests open on a server, each on a thread of its own.

    Only the server's verdict on a request is a response. A server that is gone, stays busy or wants
    another key raises `SetupError`, and the lines without a response are left to the next run.
    """

    def __init__(self, url: str, api_key: str | None, concurrency: int | None) -> None:
        self._client = Client(url, api_key)
        self._url = self._client.url
        self._concurrency = concurrency or _DEFAULT_CONCURRENCY
        self._has_failed = threading.Event()
        # Under a wrong URL every line would get a 404, which would pass for the server's verdict.
        if self._send("/v1/models").status_code != HTTPStatus.OK:
            raise SetupError(f"{self._url} has no /v1/models. Check the --url.")

    def answer(
        self, lines: list[InputLine], on_response: Callable[[InputLine, Response], None]
    ) -> None:
        outcomes: queue.SimpleQueue[tuple[InputLine, Response | Exception]] = queue.SimpleQueue()

        def send_line(line: InputLine) -> None:
            try:
                outcomes.put((line, self._send(line.url, line.body, request_id=line.id)))
            except Exception as error:
                outcomes.put((line, error))

        unsent = iter(lines)
        num_open = 0
        first_failure: Exception | None = None
        while True:
            # After a failure nothing new is sent, but the replies still on their way are kept.
            num_to_send = 0 if first_failure else self._concurrency - num_open
            for line in itertools.islice(unsent, num_to_send):
                # A pool's threads would keep the process alive after Ctrl-C, until their replies.
                threading.Thread(target=send_line, args=(line,), daemon=True).start()
                num_open += 1
            if num_open == 0:
                break
            line, outcome = outcomes.get()
            num_open -= 1
            if isinstance(outcome, Response):
                on_response(line, outcome)
            elif first_failure is None:
                first_failure = outcome
                self._has_failed.set()
        if first_failure:
            raise first_failure

    def _send(self, path: str, body: bytes | None = None, request_id: str = "") -> Response:
        """POST the body, or GET if there is none. Try again for as long as the server is busy."""
        deadline = time.monotonic() + _BUSY_TIMEOUT_S
        status, data = self._send_once(path, body, request_id)
        while status in _BUSY_STATUSES:
            if self._has_failed.wait(_BUSY_RETRY_INTERVAL_S) or time.monotonic() > deadline:
                raise SetupError(f"{self._url} keeps answering {status}.")
            status, data = self._send_once(path, body, request_id)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise SetupError(f"{self._url} answers {status}. Give its key with --api-key.")

        reply = _parse_json_object(data)
        if status == HTTPStatus.OK:
            if reply is None:
                raise SetupError(f"{self._url}{path} does not answer with JSON. Check the --url.")
            return Response(status, reply)
        if reply is None or not isinstance(reply.get("error"), dict):
            # This refusal is not in OpenAI's form. It may come from a proxy.
            text = data[:200].decode(errors="replace")
            reply = ApiError(f"The server answered {status}: {text}", status=status).body()
        return Response(status, reply)

    def _send_once(self, path: str, body: bytes | None, request_id: str) -> tuple[int, bytes]:
        return self._client.send(path, body, request_id=request_id, timeout_s=_REPLY_TIMEOUT_S)


def _parse_json_object(data: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
