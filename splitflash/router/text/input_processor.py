"""This module does all the slow work before a request is sent on: templates, tokens and grammars.

The server calls it off the event loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from splitflash.messages import Job
from splitflash.router.protocol import limits
from splitflash.router.protocol.chat import ChatRequest, RequestBody
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import CompletionRequest
from splitflash.router.text.chat_plan import plan_chat
from splitflash.router.text.chat_prompt import render_chat_prompt
from splitflash.router.text.grammars.answers import find_answer_format
from splitflash.router.text.grammars.request import (
    RequestGrammar,
    chat_grammar,
    check_grammar,
    completion_grammar,
)
from splitflash.router.text.jobs import check_prompt_length, make_jobs
from splitflash.router.text.parsing.chat_parser import ChatParser
from splitflash.router.text.served_model import ServedModel


@dataclass(frozen=True)
class PreparedRequest:
    """Holds a valid request, and the jobs that will answer it."""

    id: str
    body: RequestBody
    jobs: list[Job]  # There is one for each prompt.
    # Each job's prompt as text. A prompt of token ids has None, unless it is to be echoed.
    prompt_texts: list[str | None]
    grammar: RequestGrammar | None = None
    new_parser: Callable[[], ChatParser] | None = None  # A chat has a parser for each choice.
    # If a prompt of text is echoed with logprobs, its index maps to where its tokens begin.
    prompt_offsets: dict[int, Sequence[int]] = field(default_factory=dict)


def prepare_request(model: ServedModel, body: RequestBody, request_id: str) -> PreparedRequest:
    """Turn a body into jobs, or raise the `ApiError` that says why it cannot be served."""
    request = prepare_unchecked_request(model, body, request_id)
    if request.grammar:
        check_grammar(model, request.grammar)
    return request


def prepare_unchecked_request(
    model: ServedModel, body: RequestBody, request_id: str
) -> PreparedRequest:
    """Do all of `prepare_request` but `check_grammar`, which the server runs on other threads."""
    model.check_name(body.model)
    if isinstance(body, ChatRequest):
        return _prepare_chat(model, body, f"chatcmpl-{request_id}")
    return _prepare_completion(model, body, f"cmpl-{request_id}")


def chat_prompt_text(model: ServedModel, body: ChatRequest) -> str:
    """Return a chat's prompt. Refuse one that plainly cannot fit."""
    # Rendering is slow, and every message or call takes a token at least.
    num_entries = sum(max(1, len(message.tool_calls)) for message in body.messages)
    if num_entries > model.max_prompt_tokens:
        raise model.too_long_prompt_error()
    return render_chat_prompt(model.tokenizer, body)


def _prepare_chat(model: ServedModel, body: ChatRequest, request_id: str) -> PreparedRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    prompt_text = chat_prompt_text(model, body)
    prompt_token_ids = model.encode_prompt(prompt_text, add_special_tokens=body.add_special_tokens)
    answer_format = find_answer_format(body)
    template = model.tokenizer.chat_template
    plan = plan_chat(template, body, prompt_text, has_answer_format=answer_format is not None)
    grammar = chat_grammar(model, plan, answer_format)
    source = grammar.source if grammar else ""
    return PreparedRequest(
        id=request_id,
        body=body,
        jobs=make_jobs(model, request_id, [prompt_token_ids], body, grammar=source),
        prompt_texts=[prompt_text],
        grammar=grammar,
        new_parser=partial(ChatParser, plan),
    )


def _prepare_completion(
    model: ServedModel, body: CompletionRequest, request_id: str
) -> PreparedRequest:
    if len(body.prompts) * body.n > limits.MAX_CHOICES_PER_REQUEST:
        message = f"A request may ask for {limits.MAX_CHOICES_PER_REQUEST} answers."
        raise ApiError(message, "prompt")

    tokenized_prompts = []
    for prompt in body.prompts:
        if isinstance(prompt, str):
            prompt = model.encode_prompt(prompt, add_special_tokens=body.add_special_tokens)
        check_prompt_length(model, len(prompt))  # A refusal spares the prompts after this one.
        tokenized_prompts.append(prompt)
    grammar = completion_grammar(model, find_answer_format(body))
    source = grammar.source if grammar else ""
    jobs = make_jobs(model, request_id, tokenized_prompts, body, grammar=source, echo=body.echo)

    # Token ids are decoded only now, since `make_jobs` has checked that they are in range.
    prompt_texts: list[str | None] = []
    for prompt in body.prompts:
        if isinstance(prompt, str):
            prompt_texts.append(prompt)
        elif body.echo:
            prompt_texts.append(model.tokenizer.decode(prompt, skip_special=False))
        else:
            prompt_texts.append(None)
    return PreparedRequest(
        id=request_id,
        body=body,
        jobs=jobs,
        prompt_texts=prompt_texts,
        grammar=grammar,
        prompt_offsets=_prompt_offsets(model, body),
    )


def _prompt_offsets(model: ServedModel, body: CompletionRequest) -> dict[int, Sequence[int]]:
    if not body.echo or body.logprobs is None:
        return {}
    return {
        index: model.tokenizer.text_offsets(prompt, add_special_tokens=body.add_special_tokens)
        for index, prompt in enumerate(body.prompts)
        if isinstance(prompt, str)
    }
