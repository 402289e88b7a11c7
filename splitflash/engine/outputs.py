"""What a step yields: first as the model runner reports it, and then for each request."""

from dataclasses import dataclass, field

from splitflash.engine.request import Request
from splitflash.messages import FinishReason, Logprob


@dataclass(frozen=True, slots=True)
class SampledTokens:
    """Holds the accepted drafts of one sequence, and the target's own token after them."""

    token_ids: list[int]
    logprobs: list[Logprob] = field(default_factory=list)
    num_draft_tokens: int = 0  # that were verified
    error: str = ""  # says why the sequence's grammar cannot go on


@dataclass(frozen=True, slots=True)
class ChunkOutput:
    prompt_logprobs: list[Logprob]
    # A chunk that ends a prompt has the first token of each of the job's choices.
    first_tokens: list[SampledTokens]


@dataclass(frozen=True, slots=True)
class DraftStats:
    """Says how drafting went for a whole batch, so that the draft length can adapt."""

    expected_accepted: float = 0.0  # drafts for each request, by the drafter's own confidence
    num_passes: int = 0  # of the drafter
    seconds: float = 0.0
    later_passes_s: float = 0.0  # the part of `seconds` after the first pass


@dataclass(frozen=True, slots=True)
class StepOutput:
    """The result of one `StepPlan`, like vLLM's `ModelRunnerOutput`. Lists are in plan order."""

    decodes: list[SampledTokens]
    chunks: list[ChunkOutput] = field(default_factory=list)
    draft_stats: DraftStats = DraftStats()


@dataclass(frozen=True, slots=True)
class EngineOutput:
    """Holds what one step added to one request's answer."""

    request: Request
    sampled: SampledTokens  # without whatever came after a stop
    finish_reason: FinishReason | None
