"""Follows one answer as its tokens come: its text, and how it was made."""

import time
from dataclasses import dataclass
from typing import Any

from splitflash.messages import FinishReason, Job, Origin, Output
from splitflash.router.text import Detokenizer, Tokenizer


@dataclass
class Piece:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None


class Answer:
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job, self._detokenizer = job, Detokenizer(tokenizer, job.prompt)
        self.whole = Piece("", [], None)
        self.origin = Origin("local", 0, 0, 0)
        self.accepted_per_step: list[int] = []
        self._first_at = self._last_at = 0.0

    def take(self, output: Output) -> Piece:
        text = "".join(map(self._detokenizer.push, output.tokens))
        if output.finish_reason:
            text += self._detokenizer.rest()
        self._last_at = time.monotonic()
        if output.origin:
            self.origin, self._first_at = output.origin, self._last_at
        else:
            self.accepted_per_step.append(len(output.tokens))
        self.whole.text += text
        self.whole.token_ids += output.tokens
        self.whole.finish_reason = output.finish_reason
        return Piece(text, output.tokens, output.finish_reason)

    def usage(self) -> dict[str, Any]:
        prompt, completion = len(self.job.prompt), len(self.whole.token_ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self.origin.cached_tokens},
        }

    def meta_info(self) -> dict[str, Any]:
        steps, origin = self.accepted_per_step, self.origin
        return {
            "spec_accepted_per_step": steps,
            "spec_verify_ct": len(steps),
            "spec_accept_length": sum(steps) / len(steps) if steps else 0.0,
            "route": origin.route,
            "transfer": {
                "target_bytes": origin.target_bytes,
                "draft_bytes": origin.draft_bytes,
                "seconds": origin.transfer_s,
            },
            "timing": {
                "queue": origin.queue_s,
                "prefill": origin.prefill_s,
                "handoff": origin.handoff_s,
                "decode": self._last_at - self._first_at,
            },
        }
