"""Runs a plan on the device: draft, one target pass, verify, and commit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from splitflash.engine.cache.memory import allocate, cache_shapes
from splitflash.engine.plan import Block, Chunk, DraftLength, Plan, Sampled, StepResult
from splitflash.engine.runner.device import Accelerator, Device, open_device
from splitflash.engine.runner.graphs import Graphs, Shape
from splitflash.engine.runner.loader import Networks, load_networks
from splitflash.engine.runner.slots import Slots
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.sampling.logits_processor import Steering
from splitflash.engine.sampling.logprobs import score_prompt
from splitflash.engine.sampling.sampler import Drafts, Options, Sampler
from splitflash.engine.seats import Drawn, Seat, raw_logits, read
from splitflash.engine.spec import DRAFT, TARGET, EngineSpec
from splitflash.kernels.base import AttentionMetadata, Kernels
from splitflash.messages import Job, SamplingOptions


class _Blocks(NamedTuple):
    slots: Tensor  # the requests', and then the padding's
    options: Options
    width: DraftLength
    seats: Sequence[Seat] = ()  # the requests'. A graph knows none.


class ModelRunner:
    """Owns the weights, the caches and the slots. One thread calls `run`, in plan order."""

    def __init__(
        self,
        spec: EngineSpec,
        kernels: Kernels,
        vocabulary: Vocabulary | None = None,
        networks: Networks | None = None,
        device: Device | None = None,
    ) -> None:
        self.spec, self.kernels, self._vocabulary = spec, kernels, vocabulary
        self.device, dtype = device or open_device(spec.device), getattr(torch, spec.dtype)
        shapes = cache_shapes(spec)
        self.caches = {group: allocate(shapes[group], dtype, spec.device) for group in shapes}
        self.slots = Slots(spec.limits, self.device)
        self._seats = [Seat(Job("padding", [], 0))] * (spec.limits.max_running + 1)
        networks = networks or load_networks(spec, kernels)
        self.model, self.fingerprints = networks.model, networks.fingerprints
        self.draft_kv_writer, self.proposer = networks.encoder, networks.proposer
        self._ranks, self._unfinished = networks.tp_group, False
        self.graphs: Graphs[list[Drawn]] | None = None
        self.eager_steps = 0  # that had blocks, and that no graph could serve

    @property
    def first_heads(self) -> dict[str, int]:
        """Of this rank's KV heads, by cache group."""
        owners = {TARGET: self.spec.model, DRAFT: self.spec.drafter}
        counts = {group: own.architecture.num_kv_heads for group, own in owners.items() if own}
        return {group: self._ranks.part(count).start for group, count in counts.items()}

    @torch.inference_mode()
    def capture(self, shapes: Sequence[Shape]) -> None:
        def step(slots: Tensor, options: Options, width: int) -> list[Drawn]:
            return self._step(_Blocks(slots, options, DraftLength(width)), ())

        self.graphs = Graphs(cast(Accelerator, self.device), step, shapes, self.slots.padding)

    @torch.inference_mode()
    def run(self, plan: Plan) -> Callable[[], StepResult]:
        """Launch a step. The call returned waits until its last kernel has ended, on every rank."""
        if self._unfinished:  # its collectives would pair with those of the other ranks' last step
            raise RuntimeError("the step before this one has failed")
        self._unfinished = True
        self._prepare(plan)
        seats = [self._seats[block.slot] for block in plan.blocks]
        choices = [self._choices(chunk) for chunk in plan.chunks]
        drawn = self._launch(plan, seats) if plan.blocks or plan.chunks else []
        self._ranks.barrier(self.spec.device)
        wait = self.device.download([tensor for own in drawn for tensor in own.verdict or ()])
        self._unfinished = False
        collect = partial(self._collect, plan, [seats] * bool(seats) + choices, drawn, wait)
        if any(seat.needs_host for own in (seats, *choices) for seat in own):
            result = collect()  # the next step is steered by these tokens
            return lambda: result
        return collect

    def _prepare(self, plan: Plan) -> None:
        for copy in plan.copies:
            for group, cache in self.caches.items():
                if self.spec.limits.table_of(group) == copy.table:
                    cache[copy.destination] = cache[copy.source]
        self.slots.prepare(plan)
        for join in plan.joins:
            steering = None
            if join.job.constraints:
                steering = Steering(join.job, join.answer, self._vocabulary, self.spec.device)
            self._seats[join.slot] = Seat(join.job, steering)
            if self.proposer:
                text = (*join.job.prompt_token_ids, *join.answer)
                self.proposer.head.note_tokens(join.slot, text, new_request=True)

    def _launch(self, plan: Plan, seats: list[Seat]) -> list[Drawn]:
        if not seats:
            return self._step(None, plan.chunks)
        slots = [block.slot for block in plan.blocks] + [self.slots.padding] * plan.padding
        samplings = [seat.job.sampling for seat in seats] + [SamplingOptions()] * plan.padding
        if self.graphs and not plan.chunks and not any(seat.needs_host for seat in seats):
            return self.graphs.replay(slots, samplings, plan.width.most)
        self.eager_steps += bool(self.graphs)
        options = Options.of(samplings, self.device)
        return self._step(
            _Blocks(self.device.upload(slots), options, plan.width, seats), plan.chunks
        )

    def _step(self, blocks: _Blocks | None, chunks: Sequence[Chunk]) -> list[Drawn]:
        """The target's rows are the blocks, then the padding, then the chunks."""
        state, fast, sizes = self.slots, self.spec.fast, [len(chunk.tokens) for chunk in chunks]
        slots, tokens, block_sizes = [], [], []
        if blocks:
            steering = [seat.steering for seat in blocks.seats]
            positions, anchors = state.lengths[blocks.slots] + 1, state.anchors[blocks.slots]
            sampler = Sampler(self.kernels, blocks.options, steering, positions)
            drafts = self._draft(blocks, anchors, sampler)
            slots.append(blocks.slots)
            tokens.append(torch.cat([anchors[:, None], drafts.tokens], dim=1).flatten())
            block_sizes = [drafts.tokens.shape[1] + 1] * len(anchors)
        if chunks:
            slots.append(self.device.upload([chunk.slot for chunk in chunks]))
            tokens.append(self.device.upload([token for c in chunks for token in c.tokens]))

        batch, *context = state.batches(_joined(slots), block_sizes + sizes, *self.caches)
        states, *aux_hidden_states = self.model(
            all_tokens := _joined(tokens), self.caches[TARGET], batch
        )
        block_states, *chunk_states = states.split([sum(block_sizes), *sizes])

        # The commit has two stages, `store` and `advance`. A fast path only moves one of them.
        store = partial(self._store, all_tokens, aux_hidden_states, context)
        stored = cast(Accelerator, self.device).aside(store) if fast.side_store else store
        drawn = []
        if blocks:
            slot_state = state.slot_state(blocks.slots)
            logits = self.model.logits(block_states).unflatten(0, (len(block_sizes), -1))
            raw = raw_logits(blocks.seats, logits)
            verdict = sampler.verify(logits, drafts, slot_state if fast.folded_commit else None)
            if not fast.folded_commit:
                self.kernels.advance(slot_state, verdict.counts, verdict.tokens)
            drawn.append(Drawn(verdict, raw, drafts.drafting))
        if chunks:
            drawn += map(self._finish_chunk, chunks, chunk_states)
            self.kernels.advance(state.slot_state(slots[-1]), self.device.upload(sizes))
        stored()
        return drawn

    def _draft(self, blocks: _Blocks, anchors: Tensor, sampler: Sampler) -> Drafts:
        if (width := blocks.width).most == 0:
            return sampler.no_drafts()
        assert self.proposer and self.spec.drafter
        rows = self.spec.drafter.rows(width.most)
        (batch,) = self.slots.batches(blocks.slots, [rows] * len(anchors), DRAFT)
        proposal = self.proposer.propose(anchors, self.caches[DRAFT], batch, width.most)
        return sampler.draft(proposal, width, len(blocks.seats))

    def _store(
        self, tokens: Tensor, aux_hidden_states: list[Tensor], context: list[AttentionMetadata]
    ) -> None:
        """The one place where the drafter's context grows, for chunks and blocks alike.

        Rejected rows are stored too. They lie past the new length, where nothing reads them.
        """
        if self.draft_kv_writer:
            self.draft_kv_writer.store(tokens, aux_hidden_states, self.caches[DRAFT], *context)

    def _choices(self, chunk: Chunk) -> list[Seat]:
        job, steering = self._seats[chunk.slot]
        return [Seat(choice, steering) for choice in job.choices()] if chunk.samples else []

    def _finish_chunk(self, chunk: Chunk, states: Tensor) -> Drawn:
        """Score the prompt if asked. At its end, sample the first token of every choice."""
        job, end, scores = self._seats[chunk.slot].job, chunk.start + len(chunk.tokens), []
        if chunk.scores and job.prompt_logprobs is not None:
            following = job.prompt_token_ids[chunk.start + 1 : end + 1]
            scores = score_prompt(self.model, states, following, job.prompt_logprobs)
        if not (seats := self._choices(chunk)):
            return Drawn(prompt_logprobs=scores)
        options = Options.of([seat.job.sampling for seat in seats], self.device)
        positions = self.device.upload([end] * len(seats))
        sampler = Sampler(self.kernels, options, [seat.steering for seat in seats], positions)
        logits = self.model.logits(states[-1:]).repeat(len(seats), 1)[:, None]
        raw, verdict = raw_logits(seats, logits), sampler.verify(logits, sampler.no_drafts())
        self.slots.anchors[chunk.slot] = verdict.tokens[0, 0]
        return Drawn(verdict, raw, prompt_logprobs=scores)

    @torch.inference_mode()
    def _collect(
        self, plan: Plan, seats: list[list[Seat]], drawn: list[Drawn], wait: Callable[[], list[Any]]
    ) -> StepResult:
        """Later steps may have been launched, and may have reseated the slots."""
        values, result = iter(wait()), StepResult()
        for own_seats, own in zip(seats, drawn, strict=True):
            if len(result) < len(plan.blocks):
                result += read(own_seats, own, next(values), next(values), len(own_seats))
                continue
            first, *siblings = (
                read(own_seats, own, next(values), next(values), 1) if own_seats else [Sampled([])]
            )
            result.append(replace(first, prompt_logprobs=[*own.prompt_logprobs], siblings=siblings))
        if self.proposer:
            work: tuple[Block | Chunk, ...] = (*plan.blocks, *plan.chunks)
            for item, sampled in zip(work, result, strict=True):
                self.proposer.head.note_tokens(item.slot, sampled.tokens)
        return result


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
