"""Implements `splitflash chat`, which colours each step's tokens so that speculation is visible."""

import re
import time
from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text
from typer import Argument, Option

from splitflash.cli.chat_input import read_messages
from splitflash.cli.options import ApiKey, Url
from splitflash.client import DEFAULT_URL, Client, RefusedError

_STEP_COLOURS = ("cyan", "magenta", "green", "yellow")
_HELP = """\
/help       Show this.
/clear      Forget the conversation, and keep the system prompt.
/exit       Leave, as Ctrl-D does.
Enter       Send the message. A paste is one message, however many lines it has.
Alt-Enter   Start a new line.
Up, Down    Recall earlier messages.
Ctrl-C      Cut an answer short, or leave."""


def chat(
    message: Annotated[str | None, Argument(help="Ask this, and exit.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    system: Annotated[
        str | None, Option("--system", "--system-prompt", help="A system prompt.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, Option(min=0, show_default="the model's")] = None,
) -> None:
    """Talk to a running server. The tokens of one step share a colour."""
    client = Client(url, api_key)
    console = Console(highlight=False)
    model_name = client.json("/v1/models")["data"][0]["id"]
    system_messages = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, str]] = []

    def ask(text: str) -> None:
        question = {"role": "user", "content": text}
        body = {
            "messages": [*system_messages, *history, question],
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
    console.print(
        Text(f"{model_name}. /help lists the commands, and Ctrl-D leaves.\n", style="dim")
    )
    for text in read_messages():
        match text.strip():
            case "/exit" | "/quit":
                return
            case "/help":
                console.print(_HELP, style="dim")
            case "/clear":
                history.clear()
                console.print("The conversation starts anew.", style="dim")
            case word if re.fullmatch(r"/\w+", word):
                console.print(f"{word} is no command. /help lists them.", style="red")
            case _:
                try:
                    ask(text)
                except RefusedError as error:
                    console.print(Text(str(error), style="red"))
        console.print()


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
