"""Measures answers, prompts and decode steps on real workers. Only one worker is busy at a time."""

import itertools
import random
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from splitflash.bench.plan.driver import Driver
from splitflash.bench.plan.profile import TimedPrompt, TimedStep
from splitflash.config.schema import RoleName
from splitflash.messages import Job

_ANSWER_CONCURRENCY = 8
_MIN_ANSWERS = 12
_MAX_ANSWERS = 256
_ANSWER_TIME_S = 15  # after this, no more answers are begun than `_MIN_ANSWERS`
_PROMPT_ROUNDS = 2
_SHORTEST_PROMPT = 8  # its time is nearly all the fixed cost of a step
_STEPS_PER_WAVE = 12
_MIN_WAVES = 2
_MIN_JOBS_PER_BATCH_SIZE = 12  # acceptance varies from one answer to the next
_MIN_MEAN_STEPS = 4  # answers with fewer would end before a wave has been timed


@dataclass
class Answer:
    """Records what the model answered to one of the user's prompts."""

    job: Job
    token_ids: list[int] = field(default_factory=list)
    lens_before_steps: list[int] = field(default_factory=list)  # one for each decode step
    num_cached_tokens: int = 0


def collect_answers(driver: Driver, jobs: list[Job]) -> list[Answer]:
    """Answer the first jobs, as many as the time allows. This also warms the worker up.

    Every answer that begins also ends, so that long ones count as much as short ones.
    """
    deadline = time.monotonic() + _ANSWER_TIME_S
    answers: dict[str, Answer] = {}

    def receive() -> None:
        for output in driver.receive().outputs:
            answer = answers[output.id]
            if output.prefill_stats:
                answer.num_cached_tokens = output.prefill_stats.cached_tokens
            else:
                answer.lens_before_steps.append(len(answer.token_ids))
            answer.token_ids += output.token_ids

    for job in jobs[:_MAX_ANSWERS]:
        # The first prompt goes alone, so that the others find any shared prefix in the cache.
        while len(driver.open_job_ids) >= _ANSWER_CONCURRENCY or _is_first_in_prefill(answers):
            receive()
        if len(answers) >= _MIN_ANSWERS and time.monotonic() > deadline:
            break
        (job_id,) = driver.submit([job])
        answers[job_id] = Answer(job)
    while driver.open_job_ids:
        receive()
    return list(answers.values())


def _is_first_in_prefill(answers: dict[str, Answer]) -> bool:
    return len(answers) == 1 and not any(answer.token_ids for answer in answers.values())


def choose_prompt_lens(jobs: list[Job], max_batch_tokens: int, max_prompt: int) -> list[int]:
    """Return lengths that span the user's prompts, and reach a step that is full of prompts."""
    lengths = sorted(len(job.prompt_token_ids) for job in jobs)
    usual = [lengths[len(lengths) * percent // 100] for percent in (10, 50, 90)]
    return sorted({min(each, max_prompt) for each in (_SHORTEST_PROMPT, *usual, max_batch_tokens)})


def time_prompts(
    driver: Driver, jobs: list[Job], lengths: list[int], *, has_prefill: bool
) -> dict[RoleName, list[TimedPrompt]]:
    """Time prompts of these lengths, cut from the user's, by the role that computes them.

    The roles take turns, so that a slow spell of the machine favours neither.
    """
    tokens = itertools.cycle(token_id for job in jobs for token_id in job.prompt_token_ids)

    def time_one(length: int, role: RoleName) -> TimedPrompt:
        # With one token, no page would travel. The salt keeps the prompt out of the prefix cache.
        job = Job("", list(itertools.islice(tokens, length)), 2, cache_salt=uuid.uuid4().hex)
        sent_at = time.perf_counter()
        driver.submit([job], with_handoff=role == "prefill")
        frame = driver.receive()
        while driver.open_job_ids:
            driver.receive()
        stats = frame.outputs[0].prefill_stats
        assert stats
        return TimedPrompt(
            num_tokens=length,
            prefill_s=stats.prefill_s,
            delay_s=max(0.0, frame.received_at - sent_at - stats.prefill_s),
            transfer_s=stats.transfer_s,
            num_bytes=stats.target_bytes + stats.draft_bytes,
        )

    timed: dict[RoleName, list[TimedPrompt]] = {"decode": []}
    if has_prefill:
        timed["prefill"] = []
        time_one(lengths[0], "prefill")  # this warms the worker and the link up
    for _, length, role in itertools.product(range(_PROMPT_ROUNDS), lengths, timed):
        timed[role].append(time_one(length, role))
    return timed


def decoding_jobs(answers: list[Answer], max_length: int, *, from_start: bool) -> Iterator[Job]:
    """Yield jobs without end, each of which resumes an answer where one of its steps began.

    A batch of them has the contexts and the acceptance of a server that has been busy for long, and
    the prefix cache spares their prefill. A job that is handed off has to go `from_start`.
    """
    starts = [(answer, length) for answer in answers for length in answer.lens_before_steps]
    are_too_short = len(starts) < _MIN_MEAN_STEPS * len(answers)
    if from_start or are_too_short:
        starts = [(answer, 0) for answer in answers]
    random.Random(0).shuffle(starts)
    for answer, length in itertools.cycle(starts):
        job = replace(answer.job, output_token_ids=answer.token_ids[:length])
        if are_too_short:
            max_tokens = min(4 * _STEPS_PER_WAVE, max_length - len(job.prompt_token_ids))
            job = replace(job, max_tokens=max_tokens, stop_token_ids=frozenset(), constraints=None)
        yield job


def choose_wave_sizes(max_batch_size: int) -> list[int]:
    """Return the batch size of each wave. The sizes take turns, and small ones come more often."""
    powers = {1 << power for power in range(max_batch_size.bit_length())}
    sizes = sorted(powers | {max_batch_size})
    one_round = []
    for size in sizes:
        one_round += [size] * max(1, _MIN_JOBS_PER_BATCH_SIZE // _MIN_WAVES // size)
    return one_round * _MIN_WAVES


def time_wave(driver: Driver, jobs: list[Job], *, with_handoff: bool) -> list[TimedStep]:
    """Start the jobs together, and time some steps once none of them is in prefill any more."""
    in_prefill = set(driver.submit(jobs, with_handoff=with_handoff))
    steps: list[TimedStep] = []
    last_frame_at = 0.0
    while driver.open_job_ids and len(steps) < _STEPS_PER_WAVE:
        received_at, outputs = driver.receive()
        # With overlap, two steps may end before the worker next sends.
        num_outputs_by_job = Counter(output.id for output in outputs)
        num_steps = max(num_outputs_by_job.values())
        if not in_prefill:
            step = TimedStep(
                batch_size=len(num_outputs_by_job),
                seconds=(received_at - last_frame_at) / num_steps,
                num_draft_tokens=sum(output.num_draft_tokens for output in outputs) // num_steps,
                token_counts=[len(each.token_ids) for each in outputs if not each.finish_reason],
            )
            steps += [step] * num_steps
        in_prefill -= num_outputs_by_job.keys()
        last_frame_at = received_at
    driver.abort_all()
    return steps
