"""This module turns the tokens that workers send into text, and finds the stop strings in it."""

import time
from dataclasses import dataclass, field

from splitflash.messages import FinishReason, Job, JobOutput, Logprob, PrefillStats
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import GenerationRequest
from splitflash.router.text.detokenizer import IncrementalDetokenizer
from splitflash.router.text.markers import partial_match_length
from splitflash.router.text.tokenizer import Tokenizer


@dataclass(slots=True)
class ChoiceOutput:
    """Holds one choice's output: either what one step added to it (a delta), or all of it."""

    index: int  # A request's choices are numbered prompt by prompt, `n` for each.
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # This is the client's stop string or stop token, if any.


class OutputProcessor:
    """Follows all the choices of one request, from their first tokens until they have finished."""

    def __init__(self, jobs: list[Job], body: GenerationRequest, tokenizer: Tokenizer) -> None:
        self.choices: list[ChoiceState] = []
        for job in jobs:
            for choice_job in job.choices():
                self.choices.append(ChoiceState(len(self.choices), choice_job, body, tokenizer))
        # A prompt is computed once. Its first choice has the figures and logprobs of that.
        self.first_choices = self.choices[:: body.n]
        self._choices_by_job_id = {choice.job.id: choice for choice in self.choices}
        self._num_unfinished = len(self.choices)

    @property
    def finished(self) -> bool:
        return self._num_unfinished == 0

    def process(self, job_output: JobOutput) -> ChoiceOutput | None:
        """Add one step's output to its choice, and return the delta.

        Workers know nothing of stop strings, so the caller must abort the job when the delta has
        a finish reason. Outputs that were already on their way then yield None.
        """
        choice = self._choices_by_job_id[job_output.id]
        if choice.output.finish_reason:
            return None
        delta = choice.update(job_output)
        if delta.finish_reason:
            self._num_unfinished -= 1
        return delta


class ChoiceState:
    """Accumulates one choice's output, and records how and when it was generated."""

    def __init__(self, index: int, job: Job, body: GenerationRequest, tokenizer: Tokenizer) -> None:
        self.job = job
        self.output = ChoiceOutput(index)
        self.prompt_logprobs: list[Logprob] = []
        self.prefill_stats = PrefillStats(route="local", cached_tokens=0, queue_s=0, prefill_s=0)
        self.num_tokens_per_step: list[int] = []  # The first token is prefill's, and not in here.
        self.first_token_at = 0.0
        self.last_token_at = 0.0
        self.last_gap_s = 0.0  # This is the time between the last two steps' outputs.

        self._body = body
        self._stop_strings = body.stop_strings
        self._scores_prompt_only = body.requested_max_tokens == 0
        self._detokenizer = IncrementalDetokenizer(
            tokenizer, job.prompt_token_ids, skip_special=body.skip_special_tokens
        )
        self._held_text = ""  # This text may yet turn out to begin a stop string.

    def update(self, job_output: JobOutput) -> ChoiceOutput:
        """Add one step's output, and return the delta. Raise `ApiError` if the job has failed."""
        if job_output.finish_reason == "error":
            raise ApiError(f"The grammar is too complex to follow: {job_output.error}")

        delta = ChoiceOutput(self.output.index)
        if self._scores_prompt_only:
            delta.finish_reason = "length"
        # A step's tokens are added one at a time, so that speculation never moves the stop.
        for token_id in job_output.token_ids:
            if delta.finish_reason:
                break
            self._add_token(token_id, delta)
        if job_output.finish_reason and not delta.finish_reason:
            delta.finish_reason = job_output.finish_reason
            delta.text += self._held_text + self._detokenizer.pending_text()
        delta.logprobs = job_output.logprobs[: len(delta.token_ids)]

        self.output.text += delta.text
        self.output.logprobs += delta.logprobs
        self.output.finish_reason = delta.finish_reason
        self.output.stop_reason = delta.stop_reason
        self._record_step(job_output, len(delta.token_ids))
        return delta

    def _record_step(self, job_output: JobOutput, num_tokens: int) -> None:
        now = time.monotonic()
        if job_output.prefill_stats:
            self.prefill_stats = job_output.prefill_stats
            if job_output.prompt_logprobs:
                self.prompt_logprobs = job_output.prompt_logprobs[:]
            self.first_token_at = now
        else:
            self.num_tokens_per_step.append(num_tokens)
            self.last_gap_s = now - self.last_token_at
        self.last_token_at = now

    def _add_token(self, token_id: int, delta: ChoiceOutput) -> None:
        delta.token_ids.append(token_id)
        self.output.token_ids.append(token_id)
        if token_id in self.job.stop_token_ids:
            # EOS is a stop token of the job too, but is reported as no stop reason.
            delta.stop_reason = token_id if token_id in self._body.stop_token_ids else None
            if not self._body.include_stop_str_in_output:
                return
        new_text = self._detokenizer.push(token_id)
        if self._stop_strings:
            self._add_text_up_to_stop(new_text, delta)
        else:
            delta.text += new_text

    def _add_text_up_to_stop(self, new_text: str, delta: ChoiceOutput) -> None:
        """Finish the delta at a stop string, or else hold back what could be the start of one."""
        text = self._held_text + new_text
        may_stop = len(self.output.token_ids) > self._body.min_tokens
        if may_stop and (match := self._find_stop_string(text, len(self._held_text))):
            start, stop_string = match
            delta.text += text[:start]
            if self._body.include_stop_str_in_output:
                delta.text += stop_string
            delta.finish_reason = "stop"
            delta.stop_reason = stop_string
            return
        num_held_chars = max(partial_match_length(text, stop) for stop in self._stop_strings)
        num_safe_chars = len(text) - num_held_chars
        delta.text += text[:num_safe_chars]
        self._held_text = text[num_safe_chars:]

    def _find_stop_string(self, text: str, num_old_chars: int) -> tuple[int, str] | None:
        """Return the earliest stop string that ends in the new text, and where it starts."""
        matches = []
        for stop_string in self._stop_strings:
            start = text.find(stop_string, max(0, num_old_chars - len(stop_string) + 1))
            if start >= 0:
                matches.append((start, stop_string))
        return min(matches, default=None)
