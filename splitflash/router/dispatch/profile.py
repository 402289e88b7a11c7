"""This module says which workers may serve a request, while an update has several kinds running."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Requirements:
    """Says what a request needs of each worker that takes one of its jobs."""

    num_tokens: int  # This is its longest prompt and answer together.
    weights: str | None = None  # Once a request has begun, it stays on the weights that it had.


@dataclass(frozen=True)
class WorkerProfile:
    """Holds what the router has to know of a worker, and an update may change."""

    generation: int = 0  # Each update starts a new one. Pages travel only within a generation.
    weights: str = ""  # This is a fingerprint of the target's tensors, config and precision.
    # A decode worker has room for so long a prompt and answer, and a prefill worker for a prompt.
    max_tokens: int = sys.maxsize
    # None stands for the value in the settings that the router started with.
    page_size: int | None = None
    max_running: int | None = None

    def has_weights_for(self, requirements: Requirements) -> bool:
        return requirements.weights in (None, self.weights)

    def can_decode(self, requirements: Requirements) -> bool:
        return self.has_weights_for(requirements) and requirements.num_tokens <= self.max_tokens
