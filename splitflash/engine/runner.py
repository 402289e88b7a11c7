"""Runs a plan on the device: draft, one target pass, verify, and commit."""

import itertools

import torch
from torch import Tensor

from splitflash.drafters.base import ContextEncoder, Proposer
from splitflash.engine.cache import allocate_caches
from splitflash.engine.plan import Plan, StepResult
from splitflash.engine.sampler import Drafts, Sampler
from splitflash.engine.slots import Slots
from splitflash.engine.spec import DRAFT, TARGET, EngineSpec
from splitflash.kernels.base import Batch, Kernels
from splitflash.messages import Sampling
from splitflash.models.transformer import Transformer, rope_table
from splitflash.models.weights import Weights


class Runner:
    """Owns the weights, the caches and the slots. One thread calls `run`, in plan order."""

    def __init__(self, spec: EngineSpec, kernels: Kernels) -> None:
        limits, dtype = spec.limits, getattr(torch, spec.dtype)
        positions = limits.max_length + limits.lookahead
        self.spec, self.kernels = spec, kernels
        self.caches = allocate_caches(spec)
        self.slots = Slots(limits, spec.device)
        self._options = [Sampling()] * (limits.max_running + 1)  # by slot

        weights = Weights(spec.model.checkpoint, kernels, dtype, spec.device)
        self.model = Transformer(
            spec.model, weights, positions, spec.drafter.taps if spec.drafter else ()
        )
        self.fingerprints = {TARGET: weights.fingerprint()}
        self.encoder: ContextEncoder | None = None
        self.proposer: Proposer | None = None
        if drafter := spec.drafter:
            weights = Weights(drafter.checkpoint, kernels, dtype, spec.device)
            rope = rope_table(drafter.architecture, positions, spec.device)
            self.fingerprints[DRAFT] = weights.fingerprint()
            self.encoder = drafter.load_encoder(weights, rope)
            if limits.max_drafts:
                self.proposer = drafter.load_proposer(weights, rope, self.model)

    @torch.inference_mode()
    def run(self, plan: Plan) -> StepResult:
        """The target's rows are the blocks, then the padding, then the chunks."""
        state = self.slots
        state.prepare(plan)
        for join in plan.joins:
            self._options[join.slot] = join.job.sampling
        blocks = [block.slot for block in plan.blocks] + [state.padding] * plan.padding
        sizes = [len(chunk.tokens) for chunk in plan.chunks]
        block_rows = len(blocks) * (plan.width + 1)
        batch, *context = state.batches(
            blocks + [chunk.slot for chunk in plan.chunks],
            [plan.width + 1] * len(blocks) + sizes,
            *self.caches,
        )
        block_slots = batch.slots[: len(blocks)]

        tokens = state.upload([token for chunk in plan.chunks for token in chunk.tokens])
        counts = state.upload(sizes)
        if blocks:
            sampler = self._sampler(blocks, state.lengths[block_slots] + 1)
            anchors = state.anchors[block_slots]
            drafts = self._draft(blocks, anchors, plan.width, sampler)
            tokens = torch.cat([torch.cat([anchors[:, None], drafts.tokens], 1).flatten(), tokens])

        states, *tapped = self.model(tokens, self.caches[TARGET], batch)

        result: StepResult = []
        if blocks:
            logits = self.model.logits(states[:block_rows]).unflatten(0, (len(blocks), -1))
            verdict = sampler.verify(logits, drafts)
            state.anchors[block_slots] = verdict.last
            counts = torch.cat([verdict.counts, counts])
            kept = zip(verdict.tokens.tolist(), verdict.counts.tolist(), strict=True)
            result = [row[:count] for row, count in kept][: len(plan.blocks)]
        result += self._first_tokens(plan, states[block_rows:])
        self._commit(batch.slots, counts, tapped, context)
        return result

    def _draft(self, slots: list[int], anchors: Tensor, width: int, sampler: Sampler) -> Drafts:
        if width == 0:
            return _no_drafts(anchors)
        assert self.proposer and self.spec.drafter
        (batch,) = self.slots.batches(slots, [self.spec.drafter.block_size] * len(slots), DRAFT)
        return sampler.draft(self.proposer.propose(anchors, self.caches[DRAFT], batch, width))

    def _first_tokens(self, plan: Plan, states: Tensor) -> StepResult:
        """One token for each chunk that ends its prompt, and none for the others."""
        ends = itertools.accumulate(len(chunk.tokens) for chunk in plan.chunks)
        rows = {
            end - 1: chunk for end, chunk in zip(ends, plan.chunks, strict=True) if chunk.samples
        }
        if not rows:
            return [[] for _ in plan.chunks]
        slots = [chunk.slot for chunk in rows.values()]
        positions = self.slots.upload([chunk.start + len(chunk.tokens) for chunk in rows.values()])
        logits = self.model.logits(states[list(rows)])[:, None]
        firsts = self._sampler(slots, positions).verify(logits, _no_drafts(positions)).last
        self.slots.anchors[slots] = firsts
        sampled = iter(firsts.tolist())
        return [[next(sampled)] if chunk.samples else [] for chunk in plan.chunks]

    def _commit(
        self, slots: Tensor, counts: Tensor, tapped: list[Tensor], context: list[Batch]
    ) -> None:
        """The one place where the drafter's context grows, for chunks and blocks alike.

        Rejected rows are stored too. They lie past the new length, where nothing reads them.
        """
        if self.encoder:
            self.encoder.store(tapped, self.caches[DRAFT], *context)
        self.slots.advance(slots, counts)

    def _sampler(self, slots: list[int], positions: Tensor) -> Sampler:
        return Sampler(self.kernels, [self._options[slot] for slot in slots], positions)


def _no_drafts(like: Tensor) -> Drafts:
    return Drafts(like.new_empty(len(like), 0), None)
