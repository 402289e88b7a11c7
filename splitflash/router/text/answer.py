"""Follows one answer as its tokens come: its text, where it stops, and how it was made."""

import time
from dataclasses import dataclass, field

from splitflash.messages import FinishReason, Job, JobOutput, Logprob, PrefillStats
from splitflash.router.api.errors import ApiError
from splitflash.router.api.schema import Generation
from splitflash.router.text.tokenizer import Detokenizer, Tokenizer, unfinished


@dataclass(slots=True)
class Piece:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or the stop token


class Answer:
    def __init__(self, job: Job, tokenizer: Tokenizer, options: Generation) -> None:
        self.job, self._options, self._stops = job, options, options.stops
        skip_special = options.skip_special_tokens
        self._detokenizer = Detokenizer(tokenizer, job.prompt_token_ids, skip_special=skip_special)
        self._held = ""  # text that may yet turn out to begin a stop string
        self.whole = Piece()
        self.prefill_stats = PrefillStats("local", 0, 0, 0)
        self.accepted_per_step: list[int] = []
        self.first_at = self.last_at = 0.0

    def take(self, output: JobOutput) -> Piece:
        """Tokens are taken one at a time, so a block ends exactly where single steps would."""
        if output.finish_reason == "error":
            raise ApiError(f"The grammar is too complex to follow: {output.error}")
        piece = Piece()
        if self._options.max_tokens == 0 and not self._options.max_completion_tokens:
            piece.finish_reason = "length"  # the job's one token was only a way to score the prompt
        for token in output.token_ids:
            if not piece.finish_reason:
                self._take_token(token, piece)
        if output.finish_reason and not piece.finish_reason:
            piece.finish_reason = output.finish_reason
            piece.text += self._held + self._detokenizer.rest()
        piece.logprobs = output.logprobs[: len(piece.token_ids)]

        self.last_at = time.monotonic()
        if output.prefill_stats:
            self.prefill_stats, self.first_at = output.prefill_stats, self.last_at
        else:
            self.accepted_per_step.append(len(piece.token_ids))
        self.whole.text += piece.text
        self.whole.logprobs += piece.logprobs
        self.whole.finish_reason, self.whole.stop_reason = piece.finish_reason, piece.stop_reason
        return piece

    def _take_token(self, token: int, piece: Piece) -> None:
        keep_stop = self._options.include_stop_str_in_output
        piece.token_ids.append(token)
        self.whole.token_ids.append(token)
        if token in self.job.stop_token_ids:
            piece.stop_reason = token if token in self._options.stop_token_ids else None
            if not keep_stop:
                return
        text = self._detokenizer.push(token)
        if not self._stops:
            piece.text += text
            return
        seen, text = len(self._held), self._held + text
        if len(self.whole.token_ids) > self._options.min_tokens and (hit := self._find(text, seen)):
            start, stop = hit
            piece.text += text[:start] + stop * keep_stop
            piece.finish_reason, piece.stop_reason = "stop", stop
            return
        safe = len(text) - max(unfinished(text, stop) for stop in self._stops)
        piece.text, self._held = piece.text + text[:safe], text[safe:]

    def _find(self, text: str, seen: int) -> tuple[int, str] | None:
        """The earliest stop string that ends past the first `seen` characters."""
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        return min((hit for hit in starts if hit[0] >= 0), default=None)
