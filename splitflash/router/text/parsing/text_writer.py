"""This module keeps the whitespace around markup out of a message's reasoning and content."""

from splitflash.router.text.parsing.scanner import Write


class TextWriter:
    """Passes text on, but holds back its trailing whitespace, which may belong to a marker."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._whitespace: list[str] = []
        self.hold = self._whitespace.append

    def write(self, text: str) -> None:
        stripped = text.rstrip()
        if stripped:
            self.release()
            self._write(stripped)
        if len(stripped) < len(text):
            self.hold(text[len(stripped) :])

    def release(self) -> None:
        if self._whitespace:
            self._write("".join(self._whitespace))
            self._whitespace.clear()

    def drop_whitespace(self) -> None:
        self._whitespace.clear()
