"""Provides the HTTP client with which the commands talk to a running OpenAI-compatible server."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from splitflash.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_S = 600
_LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


class RefusedError(SetupError):
    """The server was reached, and answered with an error."""


class Client:
    """Sends requests to one server, whose URL may lack its scheme or end in `/v1`.

    A request raises RefusedError if the server answers with an error, and SetupError if no server
    answers.
    """

    def __init__(self, url: str, api_key: str | None, admin_key: str | None = None) -> None:
        if "://" not in url:
            url = f"http://{url}"
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if bearer_key := api_key or admin_key:
            self._headers["Authorization"] = f"Bearer {_header_value(bearer_key)}"
        if api_key and admin_key:  # Both are sent, since the server may have only one of them.
            self._headers["X-Api-Key"] = _header_value(admin_key)

    def json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """POST `body` to `path`, or GET `path` if there is no body, and return the answer."""
        with self._open(path, body) as response:
            return json.load(response)

    def events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """POST `body` as a streaming request, and yield each server-sent event that is JSON."""
        with self._open(path, body | {"stream": True}) as response:
            for line in response:
                if not line.startswith((b"data: {", b"data:{")):
                    continue
                event = json.loads(line.removeprefix(b"data:"))
                if error := event.get("error"):
                    raise RefusedError(error["message"] if isinstance(error, dict) else error)
                yield event

    def send(
        self, path: str, data: bytes | None, *, request_id: str, timeout_s: float
    ) -> tuple[int, bytes]:
        """POST `data`, or GET if there is none. Return the status and body, even of an error."""
        headers = {"X-Request-Id": request_id} if request_id else {}
        with self._connect(path, data, headers, timeout_s) as response:
            return response.status, response.read()

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        with self._connect(path, data, {}, _TIMEOUT_S) as response:
            if isinstance(response, urllib.error.HTTPError):
                raise RefusedError(_error_message(response))
            yield response

    @contextmanager
    def _connect(
        self, path: str, data: bytes | None, headers: dict[str, str], timeout_s: float
    ) -> Iterator[Any]:
        """Give the response, which for an error status is urllib's `HTTPError`."""
        try:
            # A proxy cannot reach this host's loopback. Other hosts use the environment's proxies.
            proxies: dict[str, str] | None = None
            if urlsplit(self.url).hostname in _LOCAL_HOSTS:
                proxies = {}
            opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
            request = urllib.request.Request(self.url + path, data, self._headers | headers)
            try:
                response = opener.open(request, timeout=timeout_s)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                yield response
        except (OSError, ValueError, HTTPException) as error:
            raise SetupError(
                f"no server answers at {self.url} ({getattr(error, 'reason', error)}). "
                "Start one with `splitflash serve`, or give its --url."
            ) from None


def _header_value(key: str) -> str:
    """Return a key's UTF-8 bytes as the Latin-1 text that urllib sends unchanged."""
    key_bytes = key.encode(errors="surrogateescape").strip()
    if len(key_bytes.splitlines()) > 1:  # urllib's own error would print the key.
        raise SetupError("a key cannot have a line break in it")
    return key_bytes.decode("latin-1")


def _error_message(error: urllib.error.HTTPError) -> str:
    """Return the message in an OpenAI error body, or the HTTP status if the body is not one."""
    try:
        details = json.load(error)["error"]
        message = details["message"]
        if details.get("code") == "invalid_admin_key":
            return f"{message} Give it with --admin-key."
    except (ValueError, KeyError, TypeError):
        message = f"the server answered {error.code} {error.reason}."
    if error.code == HTTPStatus.UNAUTHORIZED:
        return f"{message} Give it with --api-key."
    return message
