"""This module turns the tokens that workers send into each choice's text, or message."""

import io
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from splitflash.messages import FinishReason, Job, JobOutput, Logprob, LogprobTable, PrefillStats
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import GenerationRequest
from splitflash.router.text.answer_text import AnswerText
from splitflash.router.text.detokenizer import IncrementalDetokenizer
from splitflash.router.text.message_parts import JoinedParts, MessagePart
from splitflash.router.text.parsing.chat_parser import ChatParser
from splitflash.router.text.tokenizer import Tokenizer


@dataclass(slots=True)
class ChoiceDelta:
    """Holds what one step added to one choice."""

    index: int  # A request's choices are numbered prompt by prompt, `n` for each.
    text: str = ""
    parts: list[MessagePart] = field(default_factory=list)  # A chat has these in place of text.
    token_ids: list[int] = field(default_factory=list)
    num_reasoning_tokens: int = 0
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # This is the client's stop string or stop token, if any.


class ChoiceOutput:
    """Joins a choice's deltas.

    It keeps them in flat buffers, so a long answer takes no longer to collect as garbage or to free
    than a short one.
    """

    def __init__(self, index: int, *, is_streamed: bool) -> None:
        """A streamed choice has sent its text and its logprobs, and so does not keep them."""
        self.index = index
        self.token_ids = array("i")
        self.logprobs = LogprobTable()
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._text = io.StringIO()
        self._parts = JoinedParts()
        self._is_streamed = is_streamed

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @property
    def parts(self) -> list[MessagePart]:
        return self._parts.to_list()

    def add(self, delta: ChoiceDelta) -> None:
        self.token_ids.fromlist(delta.token_ids)
        self.finish_reason = delta.finish_reason
        self.stop_reason = delta.stop_reason
        if not self._is_streamed:
            self._text.write(delta.text)
            self._parts.extend(delta.parts)
            if delta.logprobs:
                self.logprobs.extend(delta.logprobs)


class OutputProcessor:
    """Follows all the choices of one request, from their first tokens until they have finished.

    A prompt's choices are set up at its first output, so that a long list is not set up at once.
    """

    def __init__(
        self,
        jobs: list[Job],
        body: GenerationRequest,
        tokenizer: Tokenizer,
        new_parser: Callable[[], ChatParser] | None = None,
    ) -> None:
        # A prompt counts once in these totals, however many choices it has.
        self.num_prompt_tokens = sum(len(job.prompt_token_ids) for job in jobs)
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0  # These are among the output tokens.
        # This is the first choice of the prompt that has queued longest, of those with a token.
        self.longest_queued: ChoiceState | None = None

        self._jobs = jobs
        self._body = body
        self._tokenizer = tokenizer
        self._new_parser = new_parser
        self._prompt_indexes = {job.id: index for index, job in enumerate(jobs)}
        self._choices_by_job_id: dict[str, ChoiceState] = {}
        self._num_unfinished = len(jobs) * body.n

    @property
    def finished(self) -> bool:
        return self._num_unfinished == 0

    @property
    def choices(self) -> list["ChoiceState"]:
        """These are all the choices, in the order of their indexes."""
        return [self.choice(job_id) for job in self._jobs for job_id in (job.id, *job.siblings)]

    @property
    def first_choices(self) -> list["ChoiceState"]:
        """A prompt is computed once. Its first choice has the figures and logprobs of that."""
        return [self.choice(job.id) for job in self._jobs]

    def choice(self, job_id: str) -> "ChoiceState":
        """Return a job's choice. A prompt's first choice must be asked for before its siblings."""
        if job_id not in self._choices_by_job_id:
            prompt_index = self._prompt_indexes[job_id]
            choice_jobs = self._jobs[prompt_index].choices()
            for index, job in enumerate(choice_jobs, start=prompt_index * self._body.n):
                parser = self._new_parser() if self._new_parser else None
                choice = ChoiceState(index, job, self._body, self._tokenizer, parser)
                self._choices_by_job_id[job.id] = choice
        return self._choices_by_job_id[job_id]

    def process(self, job_output: JobOutput) -> ChoiceDelta | None:
        """Add one step's output to its choice, and return the delta.

        Workers know nothing of stop strings, so the caller must abort the job when the delta has
        a finish reason. Outputs that were already on their way then yield None.
        """
        choice = self._choices_by_job_id.get(job_output.id) or self.choice(job_output.id)
        if choice.output.finish_reason:
            return None
        delta = choice.update(job_output)
        self.num_output_tokens += len(delta.token_ids)
        self.num_reasoning_tokens += delta.num_reasoning_tokens
        if job_output.prefill_stats and job_output.id in self._prompt_indexes:
            self._record_prompt(choice)
        if delta.finish_reason:
            self._num_unfinished -= 1
        return delta

    def _record_prompt(self, first_choice: "ChoiceState") -> None:
        stats = first_choice.prefill_stats
        self.num_cached_tokens += stats.cached_tokens
        if not self.longest_queued or stats.queue_s > self.longest_queued.prefill_stats.queue_s:
            self.longest_queued = first_choice


class ChoiceState:
    """Accumulates one choice's output, and records how and when it was generated."""

    def __init__(
        self,
        index: int,
        job: Job,
        body: GenerationRequest,
        tokenizer: Tokenizer,
        parser: ChatParser | None = None,
    ) -> None:
        self.job = job
        self.output = ChoiceOutput(index, is_streamed=body.stream)
        self.prompt_logprobs = LogprobTable()
        self.prefill_stats = PrefillStats(route="local", cached_tokens=0, queue_s=0, prefill_s=0)
        self.num_tokens_per_step = array("i")  # The first token is prefill's, and not in here.
        self.first_token_at = 0.0
        self.last_token_at = 0.0
        self.last_gap_s = 0.0  # This is the time between the last two steps' outputs.

        self._body = body
        self._answer = AnswerText(body, parser)
        self._scores_prompt_only = body.requested_max_tokens == 0
        self._detokenizer = IncrementalDetokenizer(
            tokenizer, job.prompt_token_ids, skip_special=body.skip_special_tokens
        )

    def timing(self) -> dict[str, float]:
        """Return the seconds that the choice has spent in each phase so far."""
        return {
            "queue": self.prefill_stats.queue_s,
            "prefill": self.prefill_stats.prefill_s,
            "handoff": self.prefill_stats.handoff_s,
            "decode": self.last_token_at - self.first_token_at,
        }

    def update(self, job_output: JobOutput) -> ChoiceDelta:
        """Add one step's output, and return the delta. Raise `ApiError` if the job has failed."""
        if job_output.finish_reason == "error":
            raise ApiError(f"The grammar cannot be used: {job_output.error}.")

        delta = ChoiceDelta(self.output.index)
        if self._scores_prompt_only:
            delta.finish_reason = "length"
        # A step's tokens are added one at a time, so that speculation never moves the stop.
        for token_id in job_output.token_ids:
            if delta.finish_reason:
                break
            self._add_token(token_id, delta)
        if job_output.finish_reason and not delta.finish_reason:
            delta.finish_reason = job_output.finish_reason
            self._answer.push(self._detokenizer.pending_text(), may_stop=False)
        if delta.finish_reason:
            self._answer.finish(was_cut=delta.finish_reason == "length")
        delta.text, delta.parts = self._answer.take()
        delta.logprobs = job_output.logprobs[: len(delta.token_ids)]

        self.output.add(delta)
        self._record_step(job_output, len(delta.token_ids))
        return delta

    def _record_step(self, job_output: JobOutput, num_tokens: int) -> None:
        now = time.monotonic()
        if job_output.prefill_stats:
            self.prefill_stats = job_output.prefill_stats
            if job_output.prompt_logprobs:
                self.prompt_logprobs = job_output.prompt_logprobs
            self.first_token_at = now
        else:
            self.num_tokens_per_step.append(num_tokens)
            self.last_gap_s = now - self.last_token_at
        self.last_token_at = now

    def _add_token(self, token_id: int, delta: ChoiceDelta) -> None:
        delta.token_ids.append(token_id)
        if token_id in self.job.stop_token_ids:
            # EOS is a stop token of the job too, but is reported as no stop reason.
            delta.stop_reason = token_id if token_id in self._body.stop_token_ids else None
            if not self._body.include_stop_str_in_output:
                return
        was_reasoning = self._answer.is_reasoning
        may_stop = len(self.output.token_ids) + len(delta.token_ids) > self._body.min_tokens
        self._answer.push(self._detokenizer.push(token_id), may_stop=may_stop)
        if was_reasoning or self._answer.is_reasoning:
            delta.num_reasoning_tokens += 1
        if stop_string := self._answer.stop_string:
            delta.finish_reason = "stop"
            delta.stop_reason = stop_string
