"""This module reads the setting `chat_template`."""

from pathlib import Path

from splitflash.textfile import read_text


def read_chat_template(setting: str | None) -> str | None:
    """Return the Jinja source that the setting names, or None if the checkpoint's own applies."""
    return None if setting is None else read_text(Path(setting))
