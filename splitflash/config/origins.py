"""This module reads the setting `allowed_origins`.

CORS compares origins as text, so each must be spelled exactly as a browser sends it.
"""

import json
import re
from typing import Any

_ANY_ORIGIN = "*"
_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9._-]+|\[[0-9a-f:]+\])(:(?P<port>[0-9]+))?/?"
)
_DEFAULT_PORT_OF_SCHEME = {"http": 80, "https": 443}


def parse_origins(value: Any) -> list[str]:
    """Return the origins in a list, in a JSON list as vLLM takes it, or in a single string."""
    if value is None:  # This is a YAML list whose items are all commented out.
        return []
    if isinstance(value, list | tuple):
        return [origin for item in value for origin in parse_origins(item)]
    text = str(value).strip()
    if not text.startswith("["):
        return [_as_a_browser_sends_it(text)]
    try:
        origins = json.loads(text)
    except ValueError:
        raise ValueError("""a list should be JSON, such as '["https://a.example"]'""") from None
    return parse_origins(origins)


def _as_a_browser_sends_it(origin: str) -> str:
    """Return the origin in lower case, with no trailing slash and no default port."""
    if origin == _ANY_ORIGIN:
        return origin
    match = _ORIGIN.fullmatch(origin.lower())
    if match is None:
        raise ValueError(
            "an origin should be `*`, or one scheme, host and port with no path, "
            "such as http://localhost:3000"
        )
    scheme, host, port = match.group("scheme", "host", "port")
    if port is None or int(port) == _DEFAULT_PORT_OF_SCHEME.get(scheme):
        return f"{scheme}://{host}"
    return f"{scheme}://{host}:{int(port)}"
