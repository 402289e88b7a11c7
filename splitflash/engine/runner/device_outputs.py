"""A step's result while it is still on the device, and its way to the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from splitflash.engine.outputs import ChunkOutput, DraftStats, SampledTokens, StepOutput
from splitflash.engine.runner.device import Device
from splitflash.engine.sampling.sampler import SamplerNeeds, SamplerOutput
from splitflash.kernels.interface import TokenLogprobs
from splitflash.messages import Job, Logprob


@dataclass(frozen=True)
class DeviceTokens:
    """Holds the sampler's output for a batch of decodes, or of the choices of prompts."""

    jobs: Sequence[Job]  # in the sampler's output, padding follows them
    sampled: SamplerOutput

    def for_jobs(self, jobs: Sequence[Job], device: Device) -> "DeviceTokens":
        """Turn a graph's output into that of the jobs that it was replayed for.

        A graph has room for every sequence's logprobs. The host should read only the wanted ones.
        """
        needs = SamplerNeeds.of(jobs)
        logprobs = None
        if needs.logprob_rows:
            assert self.sampled.logprobs
            rows = device.upload(needs.logprob_rows)
            values, ranks, top_ids, top_values = self.sampled.logprobs
            top = slice(needs.max_top_logprobs)
            logprobs = TokenLogprobs(
                values[rows], ranks[rows], top_ids[rows, :, top], top_values[rows, :, top]
            )
        return DeviceTokens(jobs, self.sampled._replace(logprobs=logprobs))

    def download(self, device: Device) -> Callable[[], list[SampledTokens]]:
        token_ids, num_tokens, logprobs = self.sampled
        wait = device.download([token_ids, num_tokens, *(logprobs or ())])
        return lambda: self._read(*wait())

    def _read(
        self, all_token_ids: list[list[int]], num_tokens: list[int], *all_logprobs: list[Any]
    ) -> list[SampledTokens]:
        outputs = []
        logprob_rows = zip(*all_logprobs, strict=True)  # one for each job that wants logprobs
        for index, job in enumerate(self.jobs):
            logprobs = []
            if job.logprobs is not None:
                fields = (by_token[: num_tokens[index]] for by_token in next(logprob_rows))
                logprobs = [
                    Logprob(value, top_ids[: job.logprobs], top_values[: job.logprobs], rank)
                    for value, rank, top_ids, top_values in zip(*fields, strict=True)
                ]
            sampled = SampledTokens(
                token_ids=all_token_ids[index][: num_tokens[index]],
                logprobs=logprobs,
                num_draft_tokens=len(all_token_ids[index]) - 1,
            )
            outputs.append(sampled)
        return outputs


@dataclass(frozen=True)
class DeviceChunkOutput:
    prompt_logprobs: list[Logprob]
    num_first_tokens: int  # one for each choice, if the chunk ends a prompt


@dataclass(frozen=True)
class DeviceStepOutput:
    """Becomes a `StepOutput` once it has been downloaded."""

    decodes: list[DeviceTokens] = field(default_factory=list)  # one for each `DecodeBatch`
    # For each request of those batches in turn, this is its index in the plan's decode items.
    item_indices: Sequence[int] = ()
    chunks: list[DeviceChunkOutput] = field(default_factory=list)
    # These batches have the choices of each prompt that ends, in the order of the chunks.
    first_tokens: list[DeviceTokens] = field(default_factory=list)
    draft_stats: DraftStats = field(default_factory=DraftStats)

    @property
    def choices_of_chunks(self) -> list[range]:
        """Each chunk's choices have these indices, counted through all of `first_tokens`."""
        ends = accumulate((chunk.num_first_tokens for chunk in self.chunks), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    def download(self, device: Device) -> Callable[[], StepOutput]:
        """Start the copies. The function returned waits until the whole step has ended."""
        decode_readers = [batch.download(device) for batch in self.decodes]
        choice_readers = [batch.download(device) for batch in self.first_tokens]
        # A step that samples nothing has to be waited for too: its pages are offered to a peer.
        wait_for_step = device.download([])

        def read() -> StepOutput:
            wait_for_step()
            first_tokens = [sampled for read_batch in choice_readers for sampled in read_batch()]
            chunks = [
                ChunkOutput(chunk.prompt_logprobs, [first_tokens[index] for index in choices])
                for chunk, choices in zip(self.chunks, self.choices_of_chunks, strict=True)
            ]
            all_sampled = [sampled for read_batch in decode_readers for sampled in read_batch()]
            by_item = dict(zip(self.item_indices, all_sampled, strict=True))
            decodes = [by_item[index] for index in range(len(by_item))]
            return StepOutput(decodes, chunks, self.draft_stats)

        return read
