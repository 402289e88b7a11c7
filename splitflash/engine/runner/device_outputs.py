"""A step's result while it is still on the device, and its way to the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from splitflash.engine.outputs import ChunkOutput, DraftStats, SampledTokens, StepOutput
from splitflash.engine.runner.device import Device
from splitflash.engine.sampling.logits_processor import LogitsProcessor
from splitflash.engine.sampling.logprobs import gather_logprobs
from splitflash.engine.sampling.sampler import SamplerOutput
from splitflash.messages import Job, Logprob


class RequestState(NamedTuple):
    """Holds what the model runner knows, on the host, of the request in a slot."""

    job: Job
    processor: LogitsProcessor | None = None

    @property
    def needs_host(self) -> bool:
        """Whether the host takes part in its steps, which rules out graphs and overlap."""
        return self.processor is not None or self.job.logprobs is not None


@dataclass(frozen=True)
class DeviceTokens:
    """Holds the sampler's output for a batch of decodes, or for the choices of one prompt."""

    requests: Sequence[RequestState]  # in the sampler's output, padding follows them
    sampled: SamplerOutput
    raw_logits: dict[int, Tensor]  # by index, for the requests that want logprobs
    # The choices of a prompt share one processor, which goes on to follow only the first.
    are_choices: bool = False

    def download(self, device: Device) -> Callable[[], list[SampledTokens]]:
        wait = device.download([self.sampled.token_ids, self.sampled.num_tokens])
        return lambda: self._read(*wait())

    def _read(self, all_token_ids: list[list[int]], num_tokens: list[int]) -> list[SampledTokens]:
        outputs = []
        for index, (job, processor) in enumerate(self.requests):
            token_ids = all_token_ids[index][: num_tokens[index]]
            logprobs = []
            if job.logprobs is not None:
                logprobs = gather_logprobs(self.raw_logits[index], token_ids, job.logprobs)
            if processor and (index == 0 or not self.are_choices):
                processor.accept_tokens(token_ids)
            sampled = SampledTokens(
                token_ids=token_ids,
                logprobs=logprobs,
                num_draft_tokens=len(all_token_ids[index]) - 1,
            )
            outputs.append(sampled)
        return outputs


@dataclass(frozen=True)
class DeviceChunkOutput:
    prompt_logprobs: list[Logprob]
    first_tokens: DeviceTokens | None  # if the chunk ends a prompt

    def download(self, device: Device) -> Callable[[], ChunkOutput]:
        read_first_tokens = _download_if_any(self.first_tokens, device)
        return lambda: ChunkOutput(self.prompt_logprobs, read_first_tokens())


@dataclass(frozen=True)
class DeviceStepOutput:
    """Becomes a `StepOutput` once it has been downloaded."""

    decodes: list[DeviceTokens] = field(default_factory=list)  # one for each `DecodeBatch`
    # For each request of those batches in turn, this is its index in the plan's decode items.
    item_indices: Sequence[int] = ()
    chunks: list[DeviceChunkOutput] = field(default_factory=list)
    draft_stats: DraftStats = field(default_factory=DraftStats)

    @property
    def needs_host(self) -> bool:
        """Whether it has to be read before the next step, which depends on these tokens."""
        batches = [*self.decodes, *(chunk.first_tokens for chunk in self.chunks)]
        return any(request.needs_host for batch in batches if batch for request in batch.requests)

    def download(self, device: Device) -> Callable[[], StepOutput]:
        """Start the copies. The function returned waits until the whole step has ended."""
        decode_readers = [batch.download(device) for batch in self.decodes]
        chunk_readers = [chunk.download(device) for chunk in self.chunks]
        # A step that samples nothing has to be waited for too: its pages are offered to a peer.
        wait_for_step = device.download([])

        def read() -> StepOutput:
            wait_for_step()
            chunks = [read_chunk() for read_chunk in chunk_readers]
            all_sampled = [sampled for read_batch in decode_readers for sampled in read_batch()]
            by_item = dict(zip(self.item_indices, all_sampled, strict=True))
            decodes = [by_item[index] for index in range(len(by_item))]
            return StepOutput(decodes, chunks, self.draft_stats)

        return read


def _download_if_any(
    tokens: DeviceTokens | None, device: Device
) -> Callable[[], list[SampledTokens]]:
    if tokens is None:
        return list
    return tokens.download(device)
