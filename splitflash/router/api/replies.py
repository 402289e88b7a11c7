"""This module builds the JSON of a chat or completion reply, whole or in chunks."""

import time
from typing import Any

from splitflash.router.api.choices import (
    ChatChoiceFormatter,
    ChoiceFormatter,
    CompletionChoiceFormatter,
)
from splitflash.router.protocol.requests import ChatRequest, RequestBody
from splitflash.router.text.input_processor import PreparedRequest
from splitflash.router.text.output_processor import ChoiceOutput, OutputProcessor
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]


class ReplyBuilder:
    """Shapes what an `OutputProcessor` has gathered into OpenAI's reply to one request."""

    def __init__(
        self, model: ServedModel, request: PreparedRequest, processor: OutputProcessor
    ) -> None:
        self._body = request.body
        self._processor = processor
        self._formatters = _choice_formatters(model, request, processor)
        self._common_fields = {
            "id": request.id,
            "object": _object_name(request.body),
            "created": int(time.time()),
            "model": model.name,
        }

    def whole_reply(self) -> Json:
        """Return the reply to a request that is not streamed. Every choice must have finished."""
        choices = [self._format_choice(choice.output) for choice in self._processor.choices]
        reply = self._common_fields | {"choices": choices, "usage": self.usage()}
        if self._body.return_meta_info:
            reply["meta_info"] = self._meta_info()
        return reply

    def chunk(self, delta: ChoiceOutput) -> Json:
        """Return the chunk for one delta. Each choice's deltas must come in order."""
        chunk = self._common_fields | {"choices": [self._format_choice(delta)]}
        options = self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self.usage() if options.continuous_usage_stats else None
        return chunk

    def end_stream(self, last_chunks: list[Json]) -> None:
        """Add the usage chunk and `meta_info` to a stream's last chunks, if they are wanted."""
        if self._body.stream_options.include_usage:
            last_chunks.append(self._common_fields | {"choices": [], "usage": self.usage()})
        if self._body.return_meta_info:
            last_chunks[-1]["meta_info"] = self._meta_info()

    def usage(self) -> Json:
        """Count the tokens so far. A prompt counts once, however many choices it has."""
        first_choices = self._processor.first_choices
        num_prompt_tokens = sum(len(choice.job.prompt_token_ids) for choice in first_choices)
        num_cached_tokens = sum(choice.prefill_stats.cached_tokens for choice in first_choices)
        num_output_tokens = sum(len(choice.output.token_ids) for choice in self._processor.choices)
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }

    def _format_choice(self, output: ChoiceOutput) -> Json:
        choice = {"index": output.index} | self._formatters[output.index].format(output)
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _meta_info(self) -> Json:
        """Report the steps of all choices, the transfers of all prompts, and the first's timing."""
        num_tokens_per_step = []
        for choice in self._processor.choices:
            num_tokens_per_step += choice.num_tokens_per_step
        num_steps = len(num_tokens_per_step)
        prefills = [choice.prefill_stats for choice in self._processor.first_choices]
        all_disaggregated = all(prefill.route == "disaggregated" for prefill in prefills)
        first = self._processor.choices[0]
        return {
            "spec_accepted_per_step": num_tokens_per_step,
            "spec_verify_ct": num_steps,
            "spec_accept_length": sum(num_tokens_per_step) / num_steps if num_steps else 0.0,
            "route": "disaggregated" if all_disaggregated else "local",
            "transfer": {
                "target_bytes": sum(prefill.target_bytes for prefill in prefills),
                "draft_bytes": sum(prefill.draft_bytes for prefill in prefills),
                "seconds": sum(prefill.transfer_s for prefill in prefills),
            },
            "timing": {
                "queue": first.prefill_stats.queue_s,
                "prefill": first.prefill_stats.prefill_s,
                "handoff": first.prefill_stats.handoff_s,
                "decode": first.last_token_at - first.first_token_at,
            },
        }


def _object_name(body: RequestBody) -> str:
    if not isinstance(body, ChatRequest):
        return "text_completion"
    return "chat.completion.chunk" if body.stream else "chat.completion"


def _choice_formatters(
    model: ServedModel, request: PreparedRequest, processor: OutputProcessor
) -> list[ChoiceFormatter]:
    """Make a formatter for each choice, in the order of the choices' indexes."""
    body = request.body
    formatters: list[ChoiceFormatter] = []
    for prompt_text, first_choice in zip(
        request.prompt_texts, processor.first_choices, strict=True
    ):
        for _ in range(body.n):
            formatter: ChoiceFormatter
            if isinstance(body, ChatRequest):
                formatter = ChatChoiceFormatter(
                    model, body, prompt_text or "", may_call_tools=request.may_call_tools
                )
            else:
                formatter = CompletionChoiceFormatter(model, body, prompt_text or "", first_choice)
            formatters.append(formatter)
    return formatters
