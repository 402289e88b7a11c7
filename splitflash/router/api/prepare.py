"""All the slow work before a request is sent on. It runs off the event loop."""

from dataclasses import dataclass
from typing import Any

from splitflash.messages import Job
from splitflash.router.api import limits
from splitflash.router.api.choices import ChatChoice, Choice, TextChoice
from splitflash.router.api.errors import ApiError
from splitflash.router.api.jobs import ServedModel, make_jobs
from splitflash.router.api.schema import ChatRequest, CompletionRequest, Generation
from splitflash.router.text.conversation import render_conversation
from splitflash.router.text.grammars import build_grammar, forced_tools
from splitflash.router.text.parts import PartsParser
from splitflash.router.text.tokenizer import THINK


@dataclass(frozen=True)
class Order:
    id: str
    objects: tuple[str, str]  # what a whole reply and a chunk call themselves
    options: Generation
    jobs: list[Job]
    choices: list[Choice]  # `n` for each job


def prepare(model: ServedModel, body: ChatRequest | CompletionRequest, id: str) -> Order:
    model.check_name(body.model)
    if isinstance(body, ChatRequest):
        return _chat(model, body, f"chatcmpl-{id}")
    return _completions(model, body, f"cmpl-{id}")


def _chat(model: ServedModel, body: ChatRequest, id: str) -> Order:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    text = render_conversation(model.tokenizer, body, model.tool_format)
    prompt = model.encode(text, body.add_special_tokens)
    grammar = build_grammar(body, model.tokenizer, model.vocabulary, model.tool_format, text)
    may_call = forced_tools(body) or (body.tools and body.tool_choice == "auto" and not grammar)

    def choice() -> Choice:
        parser = PartsParser(
            thinking=text.rstrip().endswith(THINK),
            tools=model.tool_format if may_call else None,
            max_calls=None if body.parallel_tool_calls else 1,
        )
        return ChatChoice(model, parser, streamed=body.stream, logprobs=body.logprobs)

    jobs = make_jobs(model, id, [prompt], body, grammar=grammar)
    objects = ("chat.completion", "chat.completion.chunk")
    return Order(id, objects, body, jobs, [choice() for _ in range(body.n)])


def _completions(model: ServedModel, body: CompletionRequest, id: str) -> Order:
    given: Any = body.prompt
    if isinstance(given, str) or not given or isinstance(given[0], int):
        given = [given]
    if len(given) * body.n > limits.ANSWERS:
        raise ApiError(f"A request may ask for {limits.ANSWERS} answers.", "prompt")
    prompts = [model.encode(p, body.add_special_tokens) if isinstance(p, str) else p for p in given]
    grammar = build_grammar(body, model.tokenizer, model.vocabulary, model.tool_format)
    jobs = make_jobs(model, id, prompts, body, grammar=grammar, echo=body.echo)

    choices: list[Choice] = []
    for prompt, ids in zip(given, prompts, strict=True):
        echo = None
        if body.echo:
            text = (
                prompt
                if isinstance(prompt, str)
                else model.tokenizer.decode(ids, skip_special=False)
            )
            echo = text, ids
        logprobs = body.logprobs is not None
        choices += [TextChoice(model, echo, logprobs=logprobs) for _ in range(body.n)]
    return Order(id, ("text_completion", "text_completion"), body, jobs, choices)
