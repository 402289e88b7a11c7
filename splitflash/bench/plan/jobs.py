"""Turns the user's prompts into the jobs that a server would make of them."""

import json
from dataclasses import dataclass
from typing import Any

from splitflash.bench.prompts import Chat, LocatedPrompt
from splitflash.errors import SetupError
from splitflash.messages import Job
from splitflash.router.protocol.chat import ChatRequest, RequestBody
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.protocol.requests import CompletionRequest
from splitflash.router.text.input_processor import prepare_request
from splitflash.router.text.served_model import ServedModel


@dataclass(frozen=True)
class Workload:
    """Holds the user's prompts, and the fields that every request has."""

    prompts: list[LocatedPrompt]
    max_tokens: int
    ignore_eos: bool
    temperature: float

    @property
    def fields(self) -> dict[str, Any]:
        return {
            "max_tokens": self.max_tokens,
            "ignore_eos": self.ignore_eos,
            "temperature": self.temperature,
        }


def workload_jobs(model: ServedModel, workload: Workload) -> list[Job]:
    """Return a job for each prompt. One that the server would refuse is refused by its line."""
    jobs = []
    for location, prompt in workload.prompts:
        try:
            body = _request_body(model, prompt, workload.fields)
            jobs += prepare_request(model, body, "plan").jobs
        except ApiError as error:
            raise SetupError(f"{location}: {error}") from None
    return jobs


def _request_body(model: ServedModel, prompt: str | Chat, fields: dict[str, Any]) -> RequestBody:
    """Text is a user's turn, unless the model has no chat template."""
    if isinstance(prompt, str):
        if not model.tokenizer.can_chat:
            return parse_body(json.dumps(fields | {"prompt": prompt}).encode(), CompletionRequest)
        prompt = {"messages": [{"role": "user", "content": prompt}]}
    return parse_body(json.dumps(fields | prompt).encode(), ChatRequest)
