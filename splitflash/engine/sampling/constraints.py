"""Keeps each request's constraints and its number of top logprobs on the device."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from splitflash.engine.cache.memory import allocate
from splitflash.engine.plan import NewRequest
from splitflash.engine.runner.device import Device
from splitflash.engine.spec import EngineSpec
from splitflash.kernels.interface import NO_GRAMMAR, NO_LOGPROBS, ConstraintState, TokenState
from splitflash.messages import Constraints


class ConstraintSlots:
    """Has a row for each request slot, like `RequestSlots`. No step needs the host to read one.

    A slot takes 8 bytes for each token of the vocabulary, and a bit for each token of each mask.
    A GPU's memory profile holds all of that. A CPU takes it only once requests have constraints.
    """

    def __init__(self, spec: EngineSpec, vocab_size: int, device: Device) -> None:
        self._device = device
        self._vocab_size = vocab_size
        num_slots = spec.limits.max_running + 1

        def per_slot(value: object, dtype: type) -> Tensor:
            return device.upload(np.array([value] * num_slots), dtype)

        def per_token(dtype: torch.dtype, *shape: int) -> Tensor:
            what = "the constraints of all request slots"
            advice = "Lower scheduler.max_running."
            return allocate((num_slots, *shape), dtype, spec.device, what, advice)

        self.state = ConstraintState(
            is_constrained=per_slot(False, bool),
            token_states=per_token(torch.int32, vocab_size),
            penalties=per_slot((1, 0, 0), np.float32),
            has_bias=per_slot(False, bool),
            biases=per_token(torch.float32, vocab_size),
            min_lengths=per_slot(0, np.int64),
            num_masks=per_slot(NO_GRAMMAR, np.int64),
            masks=per_token(torch.int32, spec.limits.max_verified_tokens, -(-vocab_size // 32)),
        )
        self.num_top_logprobs = per_slot(NO_LOGPROBS, np.int64)

    def add_request(self, request: NewRequest) -> None:
        """Set up a slot. A request that resumes, forks or was handed off brings its answer."""
        slot = request.slot
        job = request.job
        self.num_top_logprobs[slot].fill_(NO_LOGPROBS if job.logprobs is None else job.logprobs)
        self.state.num_masks[slot].fill_(0 if job.grammar else NO_GRAMMAR)
        self.state.is_constrained[slot].fill_(job.constraints is not None)
        if job.constraints is None:
            return

        constraints = job.constraints
        penalties = (
            constraints.repetition_penalty,
            constraints.frequency_penalty,
            constraints.presence_penalty,
        )
        self.state.penalties[slot].copy_(self._device.upload(penalties, np.float32))
        self.state.min_lengths[slot].fill_(len(job.prompt_token_ids) + constraints.min_tokens)
        self._set_biases(slot, constraints)

        states = self.state.token_states[slot].zero_()
        if constraints.repetition_penalty != 1:
            states.index_fill_(0, self._device.upload(job.prompt_token_ids), TokenState.IN_PROMPT)
        if constraints.min_tokens:
            self._add(states, job.stop_token_ids, TokenState.IS_STOP)
        self._add(states, request.output_token_ids, TokenState.COUNT_UNIT)

    def count_tokens(self, slots: Tensor, token_ids: Tensor, num_tokens: Tensor) -> None:
        """Add to each slot's answer the first `num_tokens` of its row of `token_ids`.

        The counts of a slot without constraints mean nothing, and its next request resets them.
        """
        positions = torch.arange(token_ids.shape[1], device=token_ids.device)
        amounts = (positions < num_tokens[:, None]).to(torch.int32) * TokenState.COUNT_UNIT
        indices = slots[:, None] * self._vocab_size + token_ids
        self.state.token_states.view(-1).scatter_add_(0, indices.flatten(), amounts.flatten())

    def _set_biases(self, slot: int, constraints: Constraints) -> None:
        logit_bias = constraints.logit_bias
        self.state.has_bias[slot].fill_(bool(logit_bias))
        if logit_bias:
            token_ids = self._device.upload(list(logit_bias))
            biases = self._device.upload(list(logit_bias.values()), np.float32)
            self.state.biases[slot].zero_().scatter_(0, token_ids, biases)

    def _add(self, states: Tensor, token_ids: Collection[int], amount: int) -> None:
        if token_ids:
            amounts = states.new_full((len(token_ids),), amount)
            states.scatter_add_(0, self._device.upload(list(token_ids)), amounts)
