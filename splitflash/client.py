"""What the commands need of a running OpenAI server."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from splitflash.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_S = 600


class RefusedError(SetupError):
    """The server answered, with an error."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        with self._open(path, body) as response:
            return json.load(response)

    def events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._open(path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith((b"data: {", b"data:{")):
                    event = json.loads(line.removeprefix(b"data:"))
                    if error := event.get("error"):
                        raise RefusedError(error["message"] if isinstance(error, dict) else error)
                    yield event

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        try:
            local = urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))
            request = urllib.request.Request(self.url + path, data, self._headers)
            with opener.open(request, timeout=_TIMEOUT_S) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise RefusedError(_explain(error)) from None
        except (OSError, ValueError, HTTPException) as error:
            raise SetupError(
                f"no server answers at {self.url} ({getattr(error, 'reason', error)}). "
                "Start one with `splitflash serve`, or give its --url."
            ) from None


def _explain(error: urllib.error.HTTPError) -> str:
    try:
        message = json.load(error)["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"the server answered {error.code} {error.reason}."
    return f"{message} Give it with --api-key." if error.code == 401 else message
