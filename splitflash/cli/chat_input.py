"""This module reads what the user says to `splitflash chat`, from a terminal or from a pipe."""

import sys
from collections.abc import Iterator
from contextlib import suppress


def read_messages() -> Iterator[str]:
    """Yield each message that is not blank, until the input ends or Ctrl-C is pressed.

    In a pipe, each line is a message.
    """
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    with suppress(EOFError, KeyboardInterrupt):
        for message in _typed_messages() if is_interactive else sys.stdin:
            if message.strip():
                # The indentation of the first line stays, since it may be pasted code.
                yield message.rstrip().lstrip("\r\n")


def _typed_messages() -> Iterator[str]:
    """Yield what is typed or pasted up to each Enter. A paste's own line ends send nothing."""
    # These take a tenth of a second to import, which other commands must not pay.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys

    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def start_a_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("enter")
    def send(event: KeyPressEvent) -> None:
        # A terminal marks no paste while an answer streams, and some never do. But a paste's next
        # line has already arrived here, which no typist achieves.
        if any(press.key != Keys.CPRResponse for press in event.app.key_processor.input_queue):
            start_a_line(event)
        else:
            event.current_buffer.validate_and_handle()

    session: PromptSession[str] = PromptSession(
        "> ", multiline=True, prompt_continuation="  ", key_bindings=bindings
    )
    while True:
        yield session.prompt()
