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
from splitflash.router.text.chat_parser import ChatParser
from splitflash.router.text.chat_prompt import render_chat_prompt
from splitflash.router.text.grammars import (
    RequestGrammar,
    build_grammar,
    check_grammar,
    forced_functions,
)
from splitflash.router.text.jobs import check_prompt_length, make_jobs
from splitflash.router.text.markers import THINK_START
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


def encode_chat(model: ServedModel, body: ChatRequest) -> tuple[str, list[int]]:
    """Return a chat's prompt as text and as tokens. Refuse one that plainly cannot fit."""
    # Rendering is slow, and every message or call takes a token at least.
    num_entries = sum(max(1, len(message.tool_calls)) for message in body.messages)
    if num_entries > model.max_prompt_tokens:
        raise model.too_long_prompt_error()
    text = render_chat_prompt(model.tokenizer, body)
    return text, model.encode_prompt(text, add_special_tokens=body.add_special_tokens)


def _prepare_chat(model: ServedModel, body: ChatRequest, request_id: str) -> PreparedRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    prompt_text, prompt_token_ids = encode_chat(model, body)
    grammar = build_grammar(model, body, chat_prompt=prompt_text)
    source = grammar.source if grammar else ""

    # With a grammar for the content, the model has no way to write a call of its own accord.
    is_free_to_call = bool(body.tools) and body.tool_choice == "auto" and not grammar
    tool_format = model.tokenizer.chat_template.tool_format
    must_call = bool(forced_functions(body))
    return PreparedRequest(
        id=request_id,
        body=body,
        jobs=make_jobs(model, request_id, [prompt_token_ids], body, grammar=source),
        prompt_texts=[prompt_text],
        grammar=grammar,
        new_parser=partial(
            ChatParser,
            starts_in_reasoning=prompt_text.rstrip().endswith(THINK_START),
            tool_format=tool_format if must_call or is_free_to_call else None,
            max_tool_calls=None if body.parallel_tool_calls else 1,
        ),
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
    grammar = build_grammar(model, body)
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
