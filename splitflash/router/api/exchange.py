"""One request from its submission to its reply: it gathers the outputs of all its choices."""

import logging
import time
from collections.abc import AsyncIterator
from typing import Any

from splitflash.messages import JobOutput, Logprob
from splitflash.router.api.jobs import ServedModel
from splitflash.router.api.prepare import Order
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.metrics import Metrics
from splitflash.router.text.answer import Answer, Piece

log = logging.getLogger(__name__)

Json = dict[str, Any]


class Exchange:
    def __init__(
        self,
        order: Order,
        model: ServedModel,
        dispatcher: Dispatcher,
        metrics: Metrics,
        arrived_at: float,
    ) -> None:
        self._order, self._options, self._metrics = order, order.options, metrics
        self._arrived_at = arrived_at
        jobs = [choice for job in order.jobs for choice in job.choices()]
        self._answers = [Answer(job, model.tokenizer, order.options) for job in jobs]
        self._index = {job.id: index for index, job in enumerate(jobs)}
        self._prompt_logprobs: list[list[Logprob]] = [[] for _ in order.jobs]
        self._open = len(jobs)
        kind = order.objects[order.options.stream]
        self._head = {
            "id": order.id,
            "object": kind,
            "created": int(time.time()),
            "model": model.name,
        }
        self._ticket = dispatcher.submit(order.jobs)

    def close(self) -> None:
        self._ticket.close()
        usage = self._usage()
        log.info(
            "[%s] %s after %.2f s: %d prompt and %d generated tokens",
            self._order.id,
            "abandoned" if self._open else "answered",
            time.monotonic() - self._arrived_at,
            usage["prompt_tokens"],
            usage["completion_tokens"],
        )

    async def whole(self) -> Json:
        while self._open:
            for output in await self._ticket.outputs():
                self._take(output)
        choices = [self._choice(index, answer.whole) for index, answer in enumerate(self._answers)]
        return self._head | {"choices": choices, "usage": self._usage()} | self._meta_info()

    async def chunks(self) -> AsyncIterator[list[Json]]:
        """One chunk for each step of each choice."""
        streaming = self._options.stream_options
        while self._open:
            chunks = []
            for index, piece in filter(None, map(self._take, await self._ticket.outputs())):
                chunks.append(self._head | {"choices": [self._choice(index, piece)]})
                if streaming.include_usage:
                    chunks[-1]["usage"] = (
                        self._usage() if streaming.continuous_usage_stats else None
                    )
            if not self._open:
                if streaming.include_usage:
                    chunks.append(self._head | {"choices": [], "usage": self._usage()})
                chunks[-1] |= self._meta_info()
            yield chunks

    def _take(self, output: JobOutput) -> tuple[int, Piece] | None:
        answer = self._answers[index := self._index[output.id]]
        if answer.whole.finish_reason:  # it met a stop string, which the worker has yet to hear of
            return None
        since = answer.last_at or self._arrived_at
        piece, (prompt, choice) = answer.take(output), divmod(index, self._options.n)
        if output.prefill_stats:
            self._metrics.first_token(answer, answer.first_at - since, counts_prompt=choice == 0)
            self._prompt_logprobs[prompt] += output.prompt_logprobs
        else:
            self._metrics.steps.add(
                output.num_draft_tokens, len(piece.token_ids), answer.last_at - since
            )
        if piece.finish_reason:
            self._open -= 1
            self._ticket.drop(output.id)
            self._metrics.finish(answer, answer.last_at - self._arrived_at)
        return index, piece

    def _choice(self, index: int, piece: Piece) -> Json:
        prompt_logprobs = self._prompt_logprobs[index // self._options.n]
        choice = {"index": index} | self._order.choices[index].render(piece, prompt_logprobs)
        if piece.finish_reason:
            choice["stop_reason"] = piece.stop_reason
        if self._options.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _usage(self) -> Json:
        prompts = self._answers[:: self._options.n]
        prompt = sum(len(answer.job.prompt_token_ids) for answer in prompts)
        completion = sum(len(answer.whole.token_ids) for answer in self._answers)
        cached = sum(answer.prefill_stats.cached_tokens for answer in prompts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _meta_info(self) -> Json:
        """Steps are listed choice by choice, and transfers add up. The rest is the first's."""
        if not self._options.return_meta_info:
            return {}
        steps = [count for answer in self._answers for count in answer.accepted_per_step]
        first, origins = (
            self._answers[0],
            [a.prefill_stats for a in self._answers[:: self._options.n]],
        )
        remote = all(prefill_stats.route == "disaggregated" for prefill_stats in origins)
        meta_info = {
            "spec_accepted_per_step": steps,
            "spec_verify_ct": len(steps),
            "spec_accept_length": sum(steps) / len(steps) if steps else 0.0,
            "route": "disaggregated" if remote else "local",
            "transfer": {
                "target_bytes": sum(prefill_stats.target_bytes for prefill_stats in origins),
                "draft_bytes": sum(prefill_stats.draft_bytes for prefill_stats in origins),
                "seconds": sum(prefill_stats.transfer_s for prefill_stats in origins),
            },
            "timing": {
                "queue": first.prefill_stats.queue_s,
                "prefill": first.prefill_stats.prefill_s,
                "handoff": first.prefill_stats.handoff_s,
                "decode": first.last_at - first.first_at,
            },
        }
        return {"meta_info": meta_info}
