"""`splitflash chat`: a conversation in which speculation can be seen."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text
from typer import Argument, Option

from splitflash.cli.options import ApiKey, Url
from splitflash.client import DEFAULT_URL, Client, RefusedError

_COLOURS = ("cyan", "magenta", "green", "yellow")


def chat(
    message: Annotated[str | None, Argument(help="Ask this, and exit.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Of each answer.")] = None,
    temperature: Annotated[float | None, Option(min=0, show_default="the model's")] = None,
) -> None:
    """Talk to a running server. The tokens of one step share a colour."""
    client, console = Client(url, api_key), Console(highlight=False)
    model = client.json("/v1/models")["data"][0]["id"]
    history = [{"role": "system", "content": system}] if system else []
    options = {"max_tokens": max_tokens, "temperature": temperature, "return_token_ids": True}

    def ask(text: str) -> None:
        turn = [{"role": "user", "content": text}]
        chunks = client.events("/v1/chat/completions", options | {"messages": history + turn})
        answer = _show(console, chunks)
        history.extend([*turn, {"role": "assistant", "content": answer}])

    if message:
        ask(message)
        return
    console.print(f"{model}. Ctrl-C cuts an answer short, and Ctrl-D leaves.", style="dim")
    for line in _lines(console):
        try:
            ask(line)
        except RefusedError as error:
            console.print(Text(str(error), "red"))


def _lines(console: Console) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # with it, `input` has arrow keys and a history
    while True:
        try:
            console.print()
            if line := input("> ").strip():  # readline must own the prompt, to redraw the line
                yield line
        except (EOFError, KeyboardInterrupt):
            console.print()
            return


def _show(console: Console, chunks: Iterator[dict[str, Any]]) -> str:
    """Finished lines scroll away above. The last one, and the figures, are redrawn."""
    answer, line, figures = "", Text(), Text(style="dim")
    tokens, started = 0, 0.0
    with Live(Group(line, figures), console=console, auto_refresh=False) as live:
        try:
            for step, (chunk, colour) in enumerate(zip(chunks, itertools.cycle(_COLOURS))):
                (choice,) = chunk["choices"]
                content = choice["delta"].get("content") or ""
                answer += content
                line.append(choice["delta"].get("reasoning_content", ""), f"dim {colour}")
                line.append(content, colour)
                *finished, line = line.split("\n", allow_blank=True)
                if step == 0:  # the first token is prefill's
                    started = time.perf_counter()
                else:
                    tokens += len(choice["token_ids"])
                    rate = tokens / (time.perf_counter() - started)
                    figures.plain = f"{rate:.0f} tokens/s, {tokens / step:.2f} tokens a step"
                live.update(Group(line, figures), refresh=True)
                for text in finished:
                    live.console.print(text)
        except KeyboardInterrupt:
            pass  # closing the stream frees the request's pages
    return answer
