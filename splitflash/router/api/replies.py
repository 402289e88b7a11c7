"""This module builds the JSON of a chat or completion reply, whole or in chunks.

Its results have `Deferred` parts, and are encoded with `encode_fragments`.
"""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from splitflash.router.api.choices import (
    ChatChoiceFormatter,
    ChoiceFormatter,
    CompletionChoiceFormatter,
)
from splitflash.router.api.completion_logprobs import (
    CompletionLogprobs,
    EncodedColumns,
    echoed_columns,
)
from splitflash.router.api.fragments import (
    Deferred,
    deferred_array,
    encode_fragments,
    encode_items,
    number_array,
)
from splitflash.router.api.logprobs import prompt_logprobs
from splitflash.router.protocol.chat import ChatRequest, RequestBody
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import CompletionRequest
from splitflash.router.text.input_processor import PreparedRequest
from splitflash.router.text.output_processor import ChoiceDelta, ChoiceOutput, OutputProcessor
from splitflash.router.text.served_model import ServedModel
from splitflash.router.text.text_offsets import TextOffsets

Json = dict[str, Any]


class ReplyBuilder:
    """Shapes what an `OutputProcessor` has gathered into OpenAI's reply to one request."""

    names_events = False

    def __init__(
        self, model: ServedModel, request: PreparedRequest, processor: OutputProcessor
    ) -> None:
        self._model = model
        self._request = request
        self._body = request.body
        self._processor = processor
        self._formatters: dict[int, ChoiceFormatter] = {}  # These are by the choice's index.
        self._has_started = False
        self._common_fields = {
            "id": request.id,
            "object": _object_name(request.body),
            "created": int(time.time()),
            "model": model.name,
        }

    def whole_reply(self) -> Json:
        """Return the reply to a request that is not streamed. Every choice must have finished."""
        choices = Deferred(self._encode_whole_choices())
        reply = self._common_fields | {"choices": choices, "usage": self._usage()}
        # vLLM has a chat's prompt fields here, and a completion's in each choice.
        reply |= self._chat_prompt_token_ids()
        if isinstance(self._body, ChatRequest) and self._body.prompt_logprobs is not None:
            (reply["prompt_logprobs"],) = self._prompt_logprobs(prompt_index=0, num_copies=1)
        if self._body.return_meta_info:
            reply["meta_info"] = self._meta_info()
        return reply

    def chunks(self, delta: ChoiceDelta) -> list[Json]:
        """Return the chunk for the delta that was processed last, and after it any usage chunk."""
        chunks = [self._common_fields | {"choices": [self._format_choice(delta)]}]
        if not self._has_started:
            self._has_started = True
            chunks[0] |= self._chat_prompt_token_ids()
        options = self._body.stream_options
        if options.include_usage:
            chunks[0]["usage"] = self._usage() if options.continuous_usage_stats else None
        if delta.finish_reason and self._processor.finished:
            if options.include_usage:
                chunks.append(self._common_fields | {"choices": [], "usage": self._usage()})
            if self._body.return_meta_info:
                chunks[-1]["meta_info"] = self._meta_info()
        return chunks

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def _usage(self) -> Json:
        processor = self._processor
        usage = {
            "prompt_tokens": processor.num_prompt_tokens,
            "completion_tokens": processor.num_output_tokens,
            "total_tokens": processor.num_prompt_tokens + processor.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": processor.num_cached_tokens},
        }
        if isinstance(self._body, ChatRequest):
            usage["completion_tokens_details"] = {
                "reasoning_tokens": processor.num_reasoning_tokens
            }
        return usage

    def _chat_prompt_token_ids(self) -> Json:
        if isinstance(self._body, ChatRequest) and self._body.return_token_ids:
            return {"prompt_token_ids": number_array(self._request.jobs[0].prompt_token_ids)}
        return {}

    def _encode_whole_choices(self) -> Iterator[bytes]:
        prefix = b"["
        for choice in self._processor.choices:
            yield from encode_fragments(self._format_choice(choice.output), prefix=prefix)
            prefix = b","
        yield b"]"

    def _format_choice(self, output: ChoiceDelta | ChoiceOutput) -> Json:
        if output.index not in self._formatters:
            self._add_formatters(prompt_index=output.index // self._body.n)
        choice = {"index": output.index} | self._formatters[output.index].format(output)
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
            del self._formatters[output.index]
        if self._body.return_token_ids:
            choice["token_ids"] = number_array(output.token_ids)
        return choice

    def _add_formatters(self, prompt_index: int) -> None:
        """Make a formatter for each choice of one prompt."""
        if isinstance(self._body, ChatRequest):
            formatters = self._chat_formatters(self._body)
        else:
            formatters = self._completion_formatters(self._body, prompt_index)
        self._formatters.update(enumerate(formatters, start=prompt_index * self._body.n))

    def _chat_formatters(self, body: ChatRequest) -> Iterator[ChoiceFormatter]:
        for _ in range(body.n):
            yield ChatChoiceFormatter(self._model, body)

    def _completion_formatters(
        self, body: CompletionRequest, prompt_index: int
    ) -> Iterator[ChoiceFormatter]:
        text_to_echo = (self._request.prompt_texts[prompt_index] or "") if body.echo else ""
        job = self._request.jobs[prompt_index]
        logprobs = self._completion_logprobs(body, prompt_index, len(text_to_echo))
        scored_prompts = self._prompt_logprobs(prompt_index, num_copies=body.n)
        for index in range(body.n):
            yield CompletionChoiceFormatter(
                text_to_echo=text_to_echo,
                logprobs=logprobs[index],
                prompt_logprobs=scored_prompts[index],
                prompt_token_ids=job.prompt_token_ids if body.return_token_ids else None,
            )

    def _completion_logprobs(
        self, body: CompletionRequest, prompt_index: int, num_echoed_chars: int
    ) -> Sequence[CompletionLogprobs | None]:
        """Return what renders the logprobs of each choice of one prompt, if there are any."""
        if body.logprobs is None:
            return [None] * body.n
        job = self._request.jobs[prompt_index]
        echoed: Sequence[EncodedColumns | None] = [None] * body.n
        if body.echo:
            echoed = echoed_columns(
                self._model,
                job.prompt_token_ids,
                self._processor.choice(job.id).prompt_logprobs,
                self._prompt_offsets(prompt_index),
                num_top=body.logprobs,
                num_choices=body.n,
            )
        new_offsets = partial(
            TextOffsets,
            self._model,
            job.prompt_token_ids,
            start=num_echoed_chars,
            skip_special=body.skip_special_tokens,
        )
        return [
            CompletionLogprobs(self._model, body.logprobs, new_offsets(), each) for each in echoed
        ]

    def _prompt_offsets(self, prompt_index: int) -> Iterable[int]:
        """Text is echoed as the client wrote it, and token ids are decoded."""
        if prompt_index in self._request.prompt_offsets:
            return self._request.prompt_offsets[prompt_index]
        offsets = TextOffsets(self._model, [], start=0, skip_special=False)
        return map(offsets.push, self._request.jobs[prompt_index].prompt_token_ids)

    def _prompt_logprobs(self, prompt_index: int, num_copies: int) -> Sequence[Deferred | None]:
        """Return copies of a prompt's `prompt_logprobs`, if any. They are rendered only once."""
        num_top = self._body.prompt_logprobs
        if num_top is None or self._body.stream:
            return [None] * num_copies
        job = self._request.jobs[prompt_index]
        table = self._processor.choice(job.id).prompt_logprobs
        runs = prompt_logprobs(self._model, job.prompt_token_ids, table, num_top)
        return [deferred_array(copy) for copy in itertools.tee(map(encode_items, runs), num_copies)]

    def _meta_info(self) -> Json:
        """Report the steps of all choices, the transfers of all prompts, and one's timing."""
        choices = self._processor.choices
        steps_by_choice = [choice.num_tokens_per_step for choice in choices]
        num_steps = sum(map(len, steps_by_choice))
        # Each choice's first token is prefill's, unless the client asked for no token at all.
        num_decoded_tokens = self._processor.num_output_tokens - len(choices)
        prefills = [choice.prefill_stats for choice in self._processor.first_choices]
        all_disaggregated = all(prefill.route == "disaggregated" for prefill in prefills)
        assert self._processor.longest_queued
        return {
            "spec_accepted_per_step": number_array(*steps_by_choice),
            "spec_verify_ct": num_steps,
            "spec_accept_length": num_decoded_tokens / num_steps if num_steps else 0.0,
            "route": "disaggregated" if all_disaggregated else "local",
            "transfer": {
                "target_bytes": sum(prefill.target_bytes for prefill in prefills),
                "draft_bytes": sum(prefill.draft_bytes for prefill in prefills),
                "seconds": sum(prefill.transfer_s for prefill in prefills),
            },
            "timing": self._processor.longest_queued.timing(),
        }


def _object_name(body: RequestBody) -> str:
    if not isinstance(body, ChatRequest):
        return "text_completion"
    return "chat.completion.chunk" if body.stream else "chat.completion"
