"""What the host knows of the requests in a step, and how it reads what was drawn for them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from splitflash.engine.plan import Drafting, Sampled
from splitflash.engine.sampling.logits_processor import Steering
from splitflash.engine.sampling.logprobs import read_logprobs
from splitflash.engine.sampling.sampler import Verdict
from splitflash.messages import Job, Logprob


class Seat(NamedTuple):
    job: Job
    steering: Steering | None = None

    @property
    def needs_host(self) -> bool:
        """If the host takes part in a step, that can be neither a graph nor overlapped."""
        return self.steering is not None or self.job.logprobs is not None


class Drawn(NamedTuple):
    """For a step's blocks, or for the choices at the end of one chunk. Still on the device."""

    verdict: Verdict | None = None
    raw_logits: Sequence[Tensor | None] = ()  # of the seats that want logprobs
    drafting: Drafting = Drafting()
    prompt_logprobs: Sequence[Logprob] = ()


def raw_logits(seats: Sequence[Seat], logits: Tensor) -> list[Tensor | None]:
    return [None if s.job.logprobs is None else logits[i].clone() for i, s in enumerate(seats)]


def read(
    seats: Sequence[Seat], drawn: Drawn, picks: list[list[int]], counts: list[int], seated: int
) -> list[Sampled]:
    """Padding follows the seats. Only the first `seated` go on in their slots."""
    sampled = list[Sampled]()
    for index, (job, steering) in enumerate(seats):
        tokens, logprobs = picks[index][: counts[index]], []
        if job.logprobs is not None and (logits := drawn.raw_logits[index]) is not None:
            logprobs = read_logprobs(logits, tokens, job.logprobs)
        if steering and index < seated:
            steering.accept(tokens)
        error, width = steering.error if steering else "", len(picks[index]) - 1
        sampled.append(Sampled(tokens, logprobs, error, drafts=width, drafting=drawn.drafting))
    return sampled
