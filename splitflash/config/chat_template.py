"""This module reads the setting `chat_template`, which is a file's path or the template itself."""

import json
from pathlib import Path

from splitflash.errors import SetupError
from splitflash.textfile import read_text


def read_chat_template(setting: str | None) -> str | None:
    """Return the Jinja source that the setting gives, or None if the checkpoint's own applies.

    Any text is valid Jinja, so a wrong file would become the prompt of every chat. It is refused.
    """
    if setting is None:
        return None
    if _has_jinja_tags(setting):
        source, template = "the inline template", setting
    else:
        source, template = setting, _read_file(Path(setting).expanduser())

    if not template.strip():
        raise SetupError(f"chat_template: {source} is empty")
    if template.lstrip().lower().startswith("<!doctype html"):
        raise SetupError(f"chat_template: {source} is a web page. Download the raw file.")
    if not _has_jinja_tags(template) or "messages" not in template:
        raise SetupError(f"chat_template: {source} is no Jinja template that reads `messages`")
    return template


def _has_jinja_tags(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_file(path: Path) -> str:
    """Return the template in a Jinja file, or in a JSON file such as `tokenizer_config.json`."""
    text = read_text(path)
    try:
        document = json.loads(text)
    except ValueError as error:
        if path.suffix.lower() == ".json":
            raise SetupError(f"chat_template: {path} is not JSON: {error}") from None
        return text
    # A bare string is a template that was copied out of such a file, with its quotes and escapes.
    template = document.get("chat_template") if isinstance(document, dict) else document
    if not isinstance(template, str):
        raise SetupError(
            f"chat_template: {path} is JSON with no single `chat_template` in it. "
            "Give a Jinja file, such as a checkpoint's chat_template.jinja."
        )
    return template
