"""Runs a plan on the device: draft, one target pass, verify, and commit."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.drafters.base import Encoder, Proposer
from splitflash.engine.cache import allocate, cache_shapes
from splitflash.engine.grammar import Vocabulary
from splitflash.engine.logprobs import read_logprobs, score_prompt
from splitflash.engine.plan import Block, Chunk, Plan, Sampled, StepResult
from splitflash.engine.sampler import Drafts, Sampler, Verdict
from splitflash.engine.slots import Slots
from splitflash.engine.spec import DRAFT, TARGET, EngineSpec
from splitflash.engine.steering import Steering
from splitflash.kernels.base import Batch, Kernels
from splitflash.messages import Job
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights


class _Seat(NamedTuple):
    """What the sampler knows of the request in a slot."""

    job: Job
    steering: Steering | None = None


class Runner:
    """Owns the weights, the caches and the slots. One thread calls `run`, in plan order."""

    def __init__(
        self, spec: EngineSpec, kernels: Kernels, vocabulary: Vocabulary | None = None
    ) -> None:
        limits, dtype, drafter = spec.limits, getattr(torch, spec.dtype), spec.drafter
        positions = limits.max_length + limits.lookahead
        self.spec, self.kernels, self._vocabulary = spec, kernels, vocabulary
        shapes = cache_shapes(spec)
        self.caches = {group: allocate(shapes[group], dtype, spec.device) for group in shapes}
        self.slots = Slots(limits, spec.device)
        self._seats = [_Seat(Job("padding", [], 0))] * (limits.max_running + 1)

        weights = Weights(spec.model.checkpoint, kernels, dtype, spec.device)
        self.model = Transformer(spec.model, weights, positions, drafter.taps if drafter else ())
        self.fingerprints = {TARGET: weights.fingerprint()}
        self.encoder: Encoder | None = None
        self.proposer: Proposer | None = None
        if drafter:
            weights = Weights(drafter.checkpoint, kernels, dtype, spec.device)
            self.fingerprints[DRAFT] = weights.fingerprint()
            self.encoder = drafter.load(weights, self.model, positions)
            if limits.max_drafts:
                weights.exact = not spec.adaptive  # draft KV is exact, since peers share it
                self.proposer = self.encoder.load_proposer(weights, len(self._seats))

    @torch.inference_mode()
    def run(self, plan: Plan) -> StepResult:
        """The target's rows are the blocks, then the padding, then the chunks."""
        self._prepare(plan)
        if not plan.blocks and not plan.chunks:
            return []
        state, rows = self.slots, 0
        blocks = [block.slot for block in plan.blocks] + [state.padding] * plan.padding
        sizes = [len(chunk.tokens) for chunk in plan.chunks]
        tokens = state.upload([token for chunk in plan.chunks for token in chunk.tokens])
        counts = state.upload(sizes)
        if blocks:
            seats, slots = [self._seats[slot] for slot in blocks], state.upload(blocks)
            sampler, anchors = self._sampler(seats, state.lengths[slots] + 1), state.anchors[slots]
            drafts = self._draft(blocks, anchors, plan, sampler)
            rows = drafts.tokens.shape[1] + 1
            tokens = torch.cat([torch.cat([anchors[:, None], drafts.tokens], 1).flatten(), tokens])

        sequences = blocks + [chunk.slot for chunk in plan.chunks]
        batch, *context = state.batches(sequences, [rows] * len(blocks) + sizes, *self.caches)
        states, *tapped = self.model(tokens, self.caches[TARGET], batch)
        block_states, *chunk_states = states.split([len(blocks) * rows, *sizes])

        result: StepResult = []
        if blocks:
            logits = self.model.logits(block_states).unflatten(0, (len(blocks), -1))
            verdict, result = _verify(seats, sampler, logits, drafts)
            state.anchors[slots], counts = verdict.last, torch.cat([verdict.counts, counts])
            del result[len(plan.blocks) :]
        result += map(self._finish_chunk, plan.chunks, chunk_states)
        self._commit(batch.slots, counts, tokens, tapped, context)
        if self.proposer:
            work: tuple[Block | Chunk, ...] = (*plan.blocks, *plan.chunks)
            for item, sampled in zip(work, result, strict=True):
                self.proposer.head.meet(item.slot, sampled.tokens)
        return result

    def _prepare(self, plan: Plan) -> None:
        for copy in plan.copies:
            for group, cache in self.caches.items():
                if self.spec.limits.table_of(group) == copy.table:
                    cache[copy.destination] = cache[copy.source]
        self.slots.prepare(plan)
        for join in plan.joins:
            steering = None
            if join.job.rules:
                steering = Steering(join.job, join.answer, self._vocabulary, self.spec.device)
            self._seats[join.slot] = _Seat(join.job, steering)
            if self.proposer:
                text = (*join.job.prompt, *join.answer)
                self.proposer.head.meet(join.slot, text, new_request=True)

    def _draft(self, slots: list[int], anchors: Tensor, plan: Plan, sampler: Sampler) -> Drafts:
        if (width := plan.width).most == 0:
            return _no_drafts(anchors)
        assert self.proposer and self.spec.drafter
        rows = self.spec.drafter.rows(width.most)
        (batch,) = self.slots.batches(slots, [rows] * len(slots), DRAFT)
        proposal = self.proposer.propose(anchors, self.caches[DRAFT], batch, width.most)
        return sampler.draft(proposal, width, len(plan.blocks))

    def _finish_chunk(self, chunk: Chunk, states: Tensor) -> Sampled:
        """Score the prompt if asked. At its end, sample the first token of every choice."""
        job, steering = self._seats[chunk.slot]
        end, scores = chunk.start + len(chunk.tokens), []
        if chunk.scores and job.prompt_logprobs is not None:
            following = job.prompt[chunk.start + 1 : end + 1]
            scores = score_prompt(self.model, states, following, job.prompt_logprobs)
        if not chunk.samples:
            return Sampled([], prompt_logprobs=scores)
        seats = [_Seat(choice, steering) for choice in job.choices()]
        positions = self.slots.upload([end] * len(seats))
        logits = self.model.logits(states[-1:]).repeat(len(seats), 1)[:, None]
        sampler = self._sampler(seats, positions)
        verdict, (own, *siblings) = _verify(seats, sampler, logits, _no_drafts(positions), 1)
        self.slots.anchors[chunk.slot] = verdict.last[0]
        return replace(own, prompt_logprobs=scores, siblings=siblings)

    def _commit(
        self,
        slots: Tensor,
        counts: Tensor,
        tokens: Tensor,
        tapped: list[Tensor],
        context: list[Batch],
    ) -> None:
        """The one place where the drafter's context grows, for chunks and blocks alike.

        Rejected rows are stored too. They lie past the new length, where nothing reads them.
        """
        if self.encoder:
            self.encoder.store(tokens, tapped, self.caches[DRAFT], *context)
        self.slots.advance(slots, counts)

    def _sampler(self, seats: list[_Seat], positions: Tensor) -> Sampler:
        options, steering = [seat.job.sampling for seat in seats], [seat.steering for seat in seats]
        return Sampler(self.kernels, options, steering, positions)


def _verify(
    seats: list[_Seat], sampler: Sampler, logits: Tensor, drafts: Drafts, seated: int | None = None
) -> tuple[Verdict, list[Sampled]]:
    """Every token is sampled here. Only the first `seated` go on in their slots, if not all do."""
    raw = [None if s.job.logprobs is None else logits[i].clone() for i, s in enumerate(seats)]
    verdict, sampled = sampler.verify(logits, drafts), list[Sampled]()
    rows = zip(seats, raw, verdict.tokens.tolist(), verdict.counts.tolist(), strict=True)
    for (job, steering), own, row, count in rows:
        tokens = row[:count]
        logprobs = [] if own is None else read_logprobs(own, tokens, job.logprobs or 0)
        if steering and (seated is None or len(sampled) < seated):
            steering.accept(tokens)
        error, width = steering.error if steering else "", len(row) - 1
        sampled.append(Sampled(tokens, logprobs, error, drafts=width, drafting=drafts.drafting))
    return verdict, sampled


def _no_drafts(like: Tensor) -> Drafts:
    return Drafts(like.new_empty(len(like), 0), None)
