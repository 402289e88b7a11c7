"""Implements `splitflash chat`, which colours each step's tokens so that speculation is visible."""

import contextlib
import time
from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text
from typer import Argument, Option

from splitflash.cli.options import ApiKey, Url
from splitflash.client import DEFAULT_URL, Client, RefusedError

_STEP_COLOURS = ("cyan", "magenta", "green", "yellow")


def chat(
    message: Annotated[str | None, Argument(help="Ask this, and exit.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, Option(min=0, show_default="the model's")] = None,
) -> None:
    """Talk to a running server. The tokens of one step share a colour."""
    client = Client(url, api_key)
    console = Console(highlight=False)
    model_name = client.json("/v1/models")["data"][0]["id"]
    history = []
    if system:
        history.append({"role": "system", "content": system})

    def ask(text: str) -> None:
        question = {"role": "user", "content": text}
        body = {
            "messages": [*history, question],
            "max_tokens": max_tokens,
            "temperature": temperature,
            "return_token_ids": True,
        }
        answer = _show_answer(console, client.events("/v1/chat/completions", body))
        # A question that the server refused never gets here, and so stays out of the history.
        history.extend([question, {"role": "assistant", "content": answer}])

    if message:
        ask(message)
        return
    console.print(f"{model_name}. Ctrl-C cuts an answer short, and Ctrl-D leaves.", style="dim")
    for line in _read_questions(console):
        try:
            ask(line)
        except RefusedError as error:
            console.print(Text(str(error), style="red"))


def _read_questions(console: Console) -> Iterator[str]:
    """Yield each line that the user types, until Ctrl-C or Ctrl-D."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # importing it gives `input` arrow keys and a history
    while True:
        try:
            console.print()
            line = input("> ").strip()  # readline must print the prompt, to redraw the line
            if line:
                yield line
        except (EOFError, KeyboardInterrupt):
            console.print()
            return


def _show_answer(console: Console, chunks: Iterator[dict[str, Any]]) -> str:
    """Print a streamed answer, which has one chunk for each step, and return its text.

    The last line and the speed under it are redrawn at each chunk. Finished lines scroll away.
    """
    answer = ""
    last_line = Text()
    speed = Text(style="dim")
    num_decoded_tokens = 0
    decode_started_at = 0.0
    with Live(Group(last_line, speed), console=console, auto_refresh=False) as live:
        try:
            for step, chunk in enumerate(chunks):
                (choice,) = chunk["choices"]
                content = choice["delta"].get("content") or ""
                reasoning = choice["delta"].get("reasoning_content", "")
                answer += content

                colour = _STEP_COLOURS[step % len(_STEP_COLOURS)]
                last_line.append(reasoning, style=f"dim {colour}")
                last_line.append(content, style=colour)
                *finished_lines, last_line = last_line.split("\n", allow_blank=True)

                if step == 0:  # the first token comes from prefill, and does not count
                    decode_started_at = time.perf_counter()
                else:
                    num_decoded_tokens += len(choice["token_ids"])
                    per_second = num_decoded_tokens / (time.perf_counter() - decode_started_at)
                    per_step = num_decoded_tokens / step
                    speed.plain = f"{per_second:.0f} tokens/s, {per_step:.2f} tokens a step"

                live.update(Group(last_line, speed), refresh=True)
                for line in finished_lines:
                    live.console.print(line)
        except KeyboardInterrupt:
            pass  # the stream is dropped, and the server then frees the request's pages
    return answer
