"""Runs a plan on the device, in five stages: prepare, draft, forward, verify and commit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.engine.cache.memory import allocate_caches, allocate_pending_inputs
from splitflash.engine.outputs import DraftStats, StepOutput
from splitflash.engine.plan import (
    DecodeItem,
    DraftLength,
    NewRequest,
    PageCopy,
    PassShape,
    PrefillChunk,
    StepPlan,
)
from splitflash.engine.runner.decode_batch import DecodeBatch, group_indices
from splitflash.engine.runner.device import Accelerator, Device
from splitflash.engine.runner.device_outputs import (
    DeviceChunkOutput,
    DeviceStepOutput,
    DeviceTokens,
)
from splitflash.engine.runner.graphs import DecodeGraphs, GraphKind, GraphShape, PrefillGraphs
from splitflash.engine.runner.loader import LoadedModels
from splitflash.engine.runner.slots import BatchLayout, RequestSlots
from splitflash.engine.sampling.constraints import ConstraintSlots
from splitflash.engine.sampling.grammar_masks import GrammarMasks
from splitflash.engine.sampling.grammar_threads import ChoiceGrammar
from splitflash.engine.sampling.logprobs import compute_prompt_logprobs
from splitflash.engine.sampling.sampler import Drafts, Sampler, SamplerNeeds
from splitflash.engine.sampling.tensors import SamplingTensors
from splitflash.engine.spec import EngineSpec
from splitflash.kernels.interface import AttentionMetadata, Caches, CacheView, Kernels
from splitflash.messages import MAX_TOP_LOGPROBS, Constraints, Job, SamplingOptions
from splitflash.models.cache_groups import (
    PENDING_INPUTS,
    RECURRENT_STATE,
    CacheGroup,
    target_groups,
)

# Only the dummy steps of start-up ask what this job needs. It needs all that a request can, so
# they compile every kernel, and take as much memory as any step.
_PADDING_JOB = Job(
    "padding", [], max_tokens=0, constraints=Constraints(), logprobs=MAX_TOP_LOGPROBS
)
_NO_NEEDS = SamplerNeeds()


class _TargetPass(NamedTuple):
    """Holds the target's pass. Its tokens are the decode batches', the chunks', then padding."""

    token_ids: Tensor
    metadata: dict[str, AttentionMetadata]  # by cache group
    hidden_states: Tensor
    aux_hidden_states: list[Tensor] | None  # None once a graph has stored draft KV from them


class _ForwardOutput(NamedTuple):
    """Holds the target's pass, and the parts of its hidden states that are not padding's."""

    target_pass: _TargetPass
    decode_states: Tensor  # [token, hidden]
    chunk_states: list[Tensor]  # each [token, hidden]


class _Choice(NamedTuple):
    """Is one of the `n` answers to a prompt that ends in this step."""

    job: Job
    chunk: PrefillChunk
    row: int  # of the prompt, in the logits of all those that end


class ModelRunner:
    """Owns the weights, the KV cache's tensors and the request slots of one rank.

    One thread calls `run`, in the order of the plans.
    """

    def __init__(
        self, spec: EngineSpec, kernels: Kernels, models: LoadedModels, device: Device
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.device = device
        self.model = models.target
        self.draft_kv_writer = models.draft_kv_writer
        self.proposer = models.proposer
        self.loaded_models = models
        self.caches = allocate_caches(spec)
        self.pending_inputs = allocate_pending_inputs(spec)
        self.slots = RequestSlots(spec, device)
        self.constraints = ConstraintSlots(spec, self.model.lm_head.vocab_size, device)
        self.graphs: DecodeGraphs[DeviceStepOutput] | None = None
        self.prefill_graphs: PrefillGraphs[_TargetPass] | None = None
        self.num_eager_steps = 0  # that had decodes, and that no graph could serve as a whole

        self._target_groups = target_groups(spec.model.architecture)
        # The other groups are written after the target's pass, from its hidden states.
        self._non_target_groups = [
            group for group in spec.cache.groups.values() if group not in self._target_groups
        ]
        self._jobs = [_PADDING_JOB] * (spec.limits.max_running + 1)  # by slot
        # The drafts of a constrained step go from its first graph to its second through these two.
        max_drafts = spec.limits.max_running * spec.limits.max_draft_tokens
        self._graph_draft_ids = device.upload([0] * max_drafts)
        self._graph_draft_scores: Tensor | None = None
        self._step_grammars: Mapping[int, ChoiceGrammar] = {}
        self._is_in_step = False

    @torch.inference_mode()
    def run(
        self, plan: StepPlan, grammars: Mapping[int, ChoiceGrammar] | None = None
    ) -> Callable[[], StepOutput]:
        """Launch a step. The function returned waits until it has ended, on every rank.

        Only the first rank is given the `grammars` of the requests that sample, by request slot.
        """
        if self._is_in_step:
            # This step's collectives would pair with those of the other ranks' last step.
            raise RuntimeError("the step before this one has failed")
        self._is_in_step = True
        self._prepare(plan)
        self._step_grammars = grammars or {}
        on_device = self._launch(plan)
        self._step_grammars = {}
        # No page may be offered or reused while a slower rank still writes it.
        self.loaded_models.tp_group.barrier(self.spec.device)
        read = on_device.download(self.device)
        self._is_in_step = False
        return lambda: self._read_output(plan, read)

    @torch.inference_mode()
    def capture_graphs(
        self, shapes: Sequence[GraphShape], pass_shapes: Sequence[PassShape] = ()
    ) -> None:
        device = cast(Accelerator, self.device)
        if shapes:
            self.graphs = DecodeGraphs(device, self._run_in_graph, shapes, self.slots.padding_slot)
        if pass_shapes:
            run_pass = self._run_pass_in_graph
            self.prefill_graphs = PrefillGraphs(device, run_pass, pass_shapes, self.slots)

    def _launch(self, plan: StepPlan) -> DeviceStepOutput:
        """Run the stages, as graphs if there are any for this step."""
        if not plan.decodes and not plan.chunks:
            return DeviceStepOutput()
        if self.graphs and plan.decodes:
            if not (plan.chunks or plan.has_lookups):
                return self._replay_graphs(self.graphs, plan)
            self.num_eager_steps += 1
        decodes = self._prepare_decodes(plan)
        return self._run_stages(decodes, plan.draft_length, plan.chunks, plan.pass_shape)

    def _replay_graphs(
        self, graphs: DecodeGraphs[DeviceStepOutput], plan: StepPlan
    ) -> DeviceStepOutput:
        jobs = [self._jobs[item.slot] for item in plan.decodes]
        slots, options = self._pad(plan.decodes, plan.num_padding)
        num_drafts = plan.draft_length.max_tokens
        replay = partial(graphs.replay, slots=slots, options=options, num_draft_tokens=num_drafts)
        if SamplerNeeds.of(jobs) == _NO_NEEDS:
            output = replay(GraphKind.PLAIN_STEP)
        else:
            masks = self._grammar_masks(slots)
            if masks:
                masks.write_first()
            draft_stats = DraftStats()
            if num_drafts:
                draft_stats = replay(GraphKind.CONSTRAINED_DRAFT).draft_stats
                if masks:
                    masks.write_up_to(self._draft_ids_of_graph(len(slots), num_drafts))
            output = replace(replay(GraphKind.CONSTRAINED_TARGET), draft_stats=draft_stats)
        tokens = output.decodes[0].for_jobs(jobs, self.device)
        return replace(output, decodes=[tokens], item_indices=range(len(jobs)))

    def _run_in_graph(
        self, kind: GraphKind, slots: Tensor, options: SamplingTensors, num_drafts: int
    ) -> DeviceStepOutput:
        """Run the stages that a graph of this kind holds."""
        needs = _NO_NEEDS
        if kind is not GraphKind.PLAIN_STEP:
            needs = SamplerNeeds.of([_PADDING_JOB] * len(slots))
        batch = self._make_batch([], [], slots, options, needs)
        if kind is GraphKind.PLAIN_STEP or num_drafts == 0:
            self._graph_draft_scores = None  # this graph may reuse those of the shape before
            return self._run_stages([batch], DraftLength(num_drafts), chunks=())

        draft_ids = self._draft_ids_of_graph(len(slots), num_drafts)
        if kind is GraphKind.CONSTRAINED_DRAFT:
            drafts = self._run_drafter(batch, DraftLength(num_drafts))
            draft_ids.copy_(drafts.token_ids)
            # The scores are too large to copy, or to keep for each shape. They are held until the
            # target's graph is captured, and no other graph is ever replayed between the two.
            self._graph_draft_scores = drafts.scores
            return DeviceStepOutput(draft_stats=drafts.stats)
        batch = batch._replace(drafts=Drafts(draft_ids, self._graph_draft_scores))
        return self._run_stages([batch], DraftLength(num_drafts), chunks=())

    def _draft_ids_of_graph(self, batch_size: int, num_drafts: int) -> Tensor:
        return self._graph_draft_ids[: batch_size * num_drafts].view(batch_size, num_drafts)

    def _run_stages(
        self,
        decodes: list[DecodeBatch],
        draft_length: DraftLength,
        chunks: Sequence[PrefillChunk],
        pass_shape: PassShape | None = None,
    ) -> DeviceStepOutput:
        """Draft, forward, verify and commit. Graphs are captured from this very function."""
        decodes, draft_stats = self._draft(decodes, draft_length)
        for batch in decodes:
            batch.sampler.prepare_to_verify(batch.drafts)
        forward = self._forward(decodes, chunks, pass_shape)
        finish_store = self._start_draft_kv_store(forward.target_pass)
        output = self._verify(decodes, chunks, forward, draft_stats)
        self._commit(decodes, chunks, forward.target_pass, output, finish_store)
        return output

    # Stage 1: prepare.

    def _prepare(self, plan: StepPlan) -> None:
        for page_copy in plan.page_copies:
            self._copy_page(page_copy)
        self.slots.apply(plan)
        for request in plan.new_requests:
            self._add_request(request)

    def _copy_page(self, page_copy: PageCopy) -> None:
        for group, cache in self.caches.items():
            if self.spec.cache.pool_of[group].name == page_copy.pool:
                cache[page_copy.destination] = cache[page_copy.source]

    def _add_request(self, request: NewRequest) -> None:
        job = request.job
        self._jobs[request.slot] = job
        self.constraints.add_request(request)
        if self.proposer:
            token_ids = (*job.prompt_token_ids, *request.output_token_ids)
            self.proposer.head.note_tokens(request.slot, token_ids, new_request=True)

    def _prepare_decodes(self, plan: StepPlan) -> list[DecodeBatch]:
        """Return a batch for each number of lookups. The one with none is left to the drafter."""
        batches = []
        lookup_lens = [len(item.lookup_token_ids) for item in plan.decodes]
        for num_lookups, item_indices in group_indices(lookup_lens).items():
            items = [plan.decodes[index] for index in item_indices]
            slots, options = self._pad(items, plan.num_padding)
            jobs = [self._jobs[item.slot] for item in items]
            batch = self._make_batch(
                jobs=jobs,
                item_indices=item_indices,
                slots=self.device.upload(slots),
                options=SamplingTensors.upload(options, self.device),
                needs=SamplerNeeds.of(jobs),
                masks=self._grammar_masks(slots),
            )
            if num_lookups:
                token_ids = [token_id for item in items for token_id in item.lookup_token_ids]
                lookups = self.device.upload(token_ids).view(len(items), num_lookups)
                batch = batch._replace(drafts=Drafts(lookups))
            batches.append(batch)
        return batches

    def _pad(
        self, items: Sequence[DecodeItem], num_padding: int
    ) -> tuple[list[int], list[SamplingOptions]]:
        """Return the request slots and the sampling options of these items, and of the padding."""
        slots = [item.slot for item in items] + [self.slots.padding_slot] * num_padding
        return slots, [self._jobs[slot].sampling for slot in slots]

    def _make_batch(
        self,
        jobs: Sequence[Job],
        item_indices: Sequence[int],
        slots: Tensor,
        options: SamplingTensors,
        needs: SamplerNeeds,
        masks: GrammarMasks | None = None,
    ) -> DecodeBatch:
        # These are read on the device, since a step in flight may still be changing them.
        anchors = self.slots.anchors[slots]
        sampler = Sampler(
            self.kernels,
            self.constraints,
            self.device,
            slots=slots,
            positions=self.slots.num_computed_tokens[slots] + 1,
            options=options,
            needs=needs,
            masks=masks,
        )
        return DecodeBatch(jobs, item_indices, slots, anchors, sampler, sampler.no_drafts())

    def _grammar_masks(self, slots: Sequence[int]) -> GrammarMasks | None:
        grammars = {
            slot: self._step_grammars.get(slot) for slot in slots if self._jobs[slot].grammar
        }
        if not grammars:
            return None
        tp_group = self.loaded_models.tp_group
        return GrammarMasks(slots, grammars, self.constraints.state, tp_group, self.device)

    # Stage 2: draft.

    def _draft(
        self, decodes: list[DecodeBatch], draft_length: DraftLength
    ) -> tuple[list[DecodeBatch], DraftStats]:
        """Run the drafter for the batch that has no drafts yet, and split that by draft length."""
        drafted = []
        stats = DraftStats()
        for batch in decodes:
            has_drafts = batch.query_len > 1  # lookups, or those of a graph that ran before
            if has_drafts or draft_length.max_tokens == 0:
                drafted.append(batch)
                continue
            drafts = self._run_drafter(batch, draft_length)
            drafted += batch._replace(drafts=drafts).split_by_draft_length()
            stats = drafts.stats
        return drafted, stats

    def _run_drafter(self, batch: DecodeBatch, draft_length: DraftLength) -> Drafts:
        assert self.proposer and self.spec.drafter
        num_draft_tokens = draft_length.max_tokens
        query_len = self.spec.drafter.num_query_tokens(num_draft_tokens)
        layout = self.slots.layout_of([query_len] * len(batch.slots))
        groups = self._non_target_groups
        metadata = self.slots.build_metadata(batch.slots, layout, query_len, groups)
        caches = self._cache_views(groups, metadata)
        proposal = self.proposer.propose(batch.anchors, caches, num_draft_tokens)
        return batch.sampler.draft(proposal, draft_length, len(batch.jobs))

    # Stage 3: forward.

    def _forward(
        self, decodes: list[DecodeBatch], chunks: Sequence[PrefillChunk], shape: PassShape | None
    ) -> _ForwardOutput:
        """Run the target once, over each decode's anchor and drafts and each chunk's tokens."""
        slots = []
        token_ids = []
        decode_lens = []
        chunk_lens = [len(chunk.token_ids) for chunk in chunks]
        for batch in decodes:
            anchors_and_drafts = torch.cat([batch.anchors[:, None], batch.drafts.token_ids], dim=1)
            slots.append(batch.slots)
            token_ids.append(anchors_and_drafts.flatten())
            decode_lens += [batch.query_len] * len(batch.slots)
        query_lens = decode_lens + chunk_lens
        padding_lens = shape.padding_lens(query_lens) if shape else []
        if chunks:
            padding_slots = [self.slots.padding_slot] * len(padding_lens)
            prompt_token_ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
            slots.append(self.device.upload([chunk.slot for chunk in chunks] + padding_slots))
            token_ids.append(self.device.upload(prompt_token_ids + [0] * sum(padding_lens)))

        layout = self.slots.layout_of(decode_lens, chunk_lens + padding_lens)
        inputs = (_concat(token_ids), _concat(slots), layout)
        if shape and self.prefill_graphs:
            target_pass = self.prefill_graphs.replay(*inputs)
        else:
            # A padded pass takes its graph's tiles, so that both give the same bits.
            target_pass = self._run_target(*inputs, shape.num_tokens if shape else max(query_lens))
        sizes = [sum(decode_lens), *chunk_lens, sum(padding_lens)]
        decode_states, *chunk_states, _ = target_pass.hidden_states.split(sizes)
        return _ForwardOutput(target_pass, decode_states, chunk_states)

    def _run_target(
        self, token_ids: Tensor, slots: Tensor, layout: BatchLayout, max_query_len: int
    ) -> _TargetPass:
        groups = self.spec.cache.groups.values()
        metadata = self.slots.build_metadata(slots, layout, max_query_len, groups)
        hidden_states, *aux_hidden_states = self.model(token_ids, self._target_caches(metadata))
        return _TargetPass(token_ids, metadata, hidden_states, aux_hidden_states)

    def _run_pass_in_graph(
        self, token_ids: Tensor, slots: Tensor, layout: BatchLayout
    ) -> _TargetPass:
        """Run what a prefill graph holds. It keeps its result's memory, so that is kept small."""
        target_pass = self._run_target(token_ids, slots, layout, max_query_len=len(token_ids))
        self._store_draft_kv(target_pass)
        return target_pass._replace(aux_hidden_states=None)

    # Stage 4: verify.

    def _verify(
        self,
        decodes: list[DecodeBatch],
        chunks: Sequence[PrefillChunk],
        forward: _ForwardOutput,
        draft_stats: DraftStats,
    ) -> DeviceStepOutput:
        decode_tokens = []
        if decodes:
            batch_sizes = [len(batch.slots) * batch.query_len for batch in decodes]
            all_logits = self.model.logits(forward.decode_states).split(batch_sizes)
            decode_tokens = list(map(self._verify_drafts, decodes, all_logits))
        item_indices = [index for batch in decodes for index in batch.item_indices]
        chunk_outputs = list(map(self._finish_chunk, chunks, forward.chunk_states))
        first_tokens = self._sample_first_tokens(chunks, forward.chunk_states)
        return DeviceStepOutput(
            decode_tokens, item_indices, chunk_outputs, first_tokens, draft_stats
        )

    def _verify_drafts(self, batch: DecodeBatch, logits: Tensor) -> DeviceTokens:
        logits = logits.unflatten(0, (len(batch.slots), batch.query_len))
        slot_state = None
        if self.spec.fast_paths.folded_commit:
            slot_state = self.slots.state_of(batch.slots)
        return DeviceTokens(batch.jobs, batch.sampler.verify(logits, batch.drafts, slot_state))

    def _finish_chunk(self, chunk: PrefillChunk, hidden_states: Tensor) -> DeviceChunkOutput:
        """Compute the prompt's logprobs, if they were asked for."""
        job = self._jobs[chunk.slot]
        prompt_logprobs = []
        if chunk.reports_prompt_logprobs and job.prompt_logprobs is not None:
            next_token_ids = job.prompt_token_ids[chunk.start + 1 : chunk.end + 1]
            prompt_logprobs = compute_prompt_logprobs(
                self.model, hidden_states, next_token_ids, job.prompt_logprobs
            )
        num_first_tokens = 1 + len(job.siblings) if chunk.samples_first_token else 0
        return DeviceChunkOutput(prompt_logprobs, num_first_tokens)

    def _sample_first_tokens(
        self, chunks: Sequence[PrefillChunk], chunk_states: list[Tensor]
    ) -> list[DeviceTokens]:
        """Sample for each choice of each prompt that ends. All share one pass over the head."""
        last_states: list[Tensor] = []
        choices = []
        for chunk, hidden_states in zip(chunks, chunk_states, strict=True):
            if chunk.samples_first_token:
                jobs = self._jobs[chunk.slot].choices()
                choices += [_Choice(job, chunk, row=len(last_states)) for job in jobs]
                last_states.append(hidden_states[-1:])
        if not choices:
            return []
        logits = self.model.logits(_concat(last_states))
        # Each choice needs its own copy of the logits, so their number at a time is bounded.
        batch_size = self.spec.limits.max_running
        return [
            self._sample_choices(choices[start : start + batch_size], logits)
            for start in range(0, len(choices), batch_size)
        ]

    def _sample_choices(self, choices: list[_Choice], prompt_logits: Tensor) -> DeviceTokens:
        slots = [choice.chunk.slot for choice in choices]
        jobs = [choice.job for choice in choices]
        sampler = Sampler(
            self.kernels,
            self.constraints,
            self.device,
            slots=self.device.upload(slots),
            positions=self.device.upload([choice.chunk.end for choice in choices]),
            options=SamplingTensors.upload([job.sampling for job in jobs], self.device),
            needs=SamplerNeeds.of(jobs),
            masks=self._grammar_masks(slots),
        )
        logits = prompt_logits[self.device.upload([choice.row for choice in choices])]
        return DeviceTokens(jobs, sampler.verify(logits[:, None], sampler.no_drafts()))

    # Stage 5: commit. It advances the slots, the penalties' counts and the recurrent state, and
    # stores draft KV. Fast paths call the same code earlier: `folded_commit` advances the slots
    # during verify, and `side_store` starts the store before it, as a prefill graph does.

    def _commit(
        self,
        decodes: list[DecodeBatch],
        chunks: Sequence[PrefillChunk],
        target_pass: _TargetPass,
        output: DeviceStepOutput,
        finish_store: Callable[[], object],
    ) -> None:
        for batch, tokens in zip(decodes, output.decodes, strict=True):
            token_ids, num_tokens, _ = tokens.sampled
            if not self.spec.fast_paths.folded_commit:
                self.kernels.advance_slots(self.slots.state_of(batch.slots), num_tokens, token_ids)
            if batch.sampler.needs.constraints:
                self.constraints.count_tokens(batch.slots, token_ids, num_tokens)
        if chunks:
            slots = self.device.upload([chunk.slot for chunk in chunks])
            num_tokens = self.device.upload([len(chunk.token_ids) for chunk in chunks])
            self.kernels.advance_slots(self.slots.state_of(slots), num_tokens)
        if output.first_tokens:
            self._commit_first_tokens(chunks, output)
        if self.spec.cache.state_pool and any(batch.query_len > 1 for batch in decodes):
            self._commit_state(target_pass.metadata, output)
        finish_store()

    def _commit_first_tokens(
        self, chunks: Sequence[PrefillChunk], output: DeviceStepOutput
    ) -> None:
        """A prompt's first choice stays in its slot. The others get theirs as new requests."""
        slots = self.device.upload([chunk.slot for chunk in chunks if chunk.samples_first_token])
        rows = [choices.start for choices in output.choices_of_chunks if choices]
        all_token_ids = _concat([tokens.sampled.token_ids for tokens in output.first_tokens])
        token_ids = all_token_ids[self.device.upload(rows)]
        self.slots.anchors[slots] = token_ids[:, 0]
        if any(self._jobs[chunk.slot].constraints for chunk in chunks):
            self.constraints.count_tokens(slots, token_ids, torch.ones_like(slots))

    def _commit_state(
        self, metadata: dict[str, AttentionMetadata], output: DeviceStepOutput
    ) -> None:
        """Apply the anchors and the accepted drafts. The pass has applied all certain tokens."""
        num_tokens = _concat([tokens.sampled.num_tokens for tokens in output.decodes])
        if output.chunks:
            num_seqs = len(metadata[RECURRENT_STATE].seq_lens)
            num_tokens = F.pad(num_tokens, (0, num_seqs - len(num_tokens)))
        self.model.commit_state(num_tokens, self._target_caches(metadata))

    def _start_draft_kv_store(self, target_pass: _TargetPass) -> Callable[[], object]:
        """Return the function that completes the store. On a side stream, it starts right now."""
        if self.spec.fast_paths.side_store:
            accelerator = cast(Accelerator, self.device)
            return accelerator.run_on_side_stream(lambda: self._store_draft_kv(target_pass))
        return lambda: self._store_draft_kv(target_pass)

    def _store_draft_kv(self, target_pass: _TargetPass) -> None:
        """Write draft KV for every token of the pass. This is the one place where it grows.

        Rejected drafts are stored too. They lie past the new length, where nothing reads them.
        """
        writer = self.draft_kv_writer or self.loaded_models.recorder
        if writer and target_pass.aux_hidden_states is not None:
            caches = self._cache_views(self._non_target_groups, target_pass.metadata)
            writer.store(target_pass.token_ids, target_pass.aux_hidden_states, caches)

    @torch.inference_mode()
    def _read_output(self, plan: StepPlan, read: Callable[[], StepOutput]) -> StepOutput:
        output = read()
        self._note_sampled_tokens(plan, output)
        return output

    def _note_sampled_tokens(self, plan: StepPlan, output: StepOutput) -> None:
        """Tell the drafter's head of the new tokens, since its shortlist follows each request."""
        if self.proposer is None:
            return
        for item, sampled in zip(plan.decodes, output.decodes, strict=True):
            self.proposer.head.note_tokens(item.slot, sampled.token_ids)
        for chunk, chunk_output in zip(plan.chunks, output.chunks, strict=True):
            if chunk_output.first_tokens:
                self.proposer.head.note_tokens(chunk.slot, chunk_output.first_tokens[0].token_ids)

    def _target_caches(self, metadata: dict[str, AttentionMetadata]) -> Caches:
        caches = self._cache_views(self._target_groups, metadata)
        if self.pending_inputs is None:
            return caches
        pending = CacheView(self.pending_inputs, metadata[RECURRENT_STATE])
        return {**caches, PENDING_INPUTS: pending}

    def _cache_views(
        self, groups: Sequence[CacheGroup], metadata: dict[str, AttentionMetadata]
    ) -> Caches:
        return {g.name: CacheView(self.caches[g.name], metadata[g.name]) for g in groups}


def _concat(parts: list[Tensor]) -> Tensor:
    """Join tensors. Most steps have only one, and are spared a kernel."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)
