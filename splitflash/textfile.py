"""Reads the text files that people write, however their editor saved them."""

import json
from pathlib import Path

from splitflash.errors import SetupError


def read_text(path: Path) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file, with `\\n` line ends and no BOM.

    Raises SetupError if the file cannot be read, or names the line that is not Unicode.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    try:
        # This looks only at the byte order mark and at zero bytes, so it suits any text.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(
            f"{path}, line {line_number}: not Unicode text. Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
