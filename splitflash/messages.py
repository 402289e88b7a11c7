"""Everything that travels over ZeroMQ. A frame is a msgpack list of these typed messages."""

from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

PROTOCOL_VERSION = 2

FinishReason = Literal["stop", "length", "error"]
Route = Literal["disaggregated", "local"]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A part of a message."""


class Tagged(Record, frozen=True, tag=True):
    """A message."""


class SamplingOptions(Record, frozen=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # signed, 64 bits
    coupled: bool = False  # how drafts are verified; otherwise by rejection


class Constraints(Record, frozen=True):
    """What changes a token's logits, by the tokens before it."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    grammar: str = ""  # in llguidance's Lark


class Job(Record, frozen=True):
    """What to generate. The router has checked that it fits the model and the pools."""

    id: str
    prompt_token_ids: list[int]
    max_tokens: int
    sampling: SamplingOptions = SamplingOptions()
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    constraints: Constraints | None = None
    logprobs: int | None = None  # these two count alternatives. None is no logprobs at all.
    prompt_logprobs: int | None = None
    siblings: dict[str, int] = {}  # further answers to this prompt: each one's seed, by its id
    output_token_ids: list[int] = []  # so far, if the job began on a worker that is gone

    def choices(self) -> list["Job"]:
        """This job and its siblings. They share a prefill, and part at the first token."""
        others = (
            replace(self, id=id, sampling=replace(self.sampling, seed=seed), siblings={})
            for id, seed in self.siblings.items()
        )
        return [self, *others]


class Logprob(Record, frozen=True, array_like=True):
    value: float
    top_ids: list[int]
    top_values: list[float]


class PrefillStats(Record, frozen=True):
    """How a request's prompt was computed."""

    route: Route
    cached_tokens: int
    queue_s: float
    prefill_s: float
    handoff_s: float = 0.0  # from the prompt's end to decode's start: what prefill did not hide
    transfer_s: float = 0.0  # with a read in flight, hidden or not
    target_bytes: int = 0
    draft_bytes: int = 0


@dataclass(frozen=True)
class GroupMetadata:
    """A cache group as data. Pages mean the same on two workers only if all of this is equal."""

    dtype: str
    page_size: int
    layers: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    layout: str
    weights: str  # a fingerprint of the tensors
    config: str  # and of the rest that shapes the values, such as RoPE


@dataclass(frozen=True)
class MemoryRegion:
    """Where a group's pages lie in one rank's memory. A page has that rank's heads in turn."""

    address: int
    page_bytes: int
    pages: int
    gpu: int | None
    first_head: int = 0
    heads: int = 1

    @property
    def held(self) -> range:
        return range(self.first_head, self.first_head + self.heads)


@dataclass(frozen=True)
class AgentMetadata:
    """What a reader needs to reach one rank's pages."""

    metadata: bytes
    regions: dict[str, MemoryRegion]


@dataclass(frozen=True)
class PeerMetadata:
    name: str
    incarnation: str  # new with every start of the process
    protocol_version: int
    groups: dict[str, GroupMetadata]  # those that may travel
    addresses: list[AgentMetadata]  # by rank


# Router to worker


class Hello(Tagged, frozen=True):
    """The sender is the router, and wants every `WorkerStatus` from now on."""


class Submit(Tagged, frozen=True):
    job: Job
    prefill_worker: str | None = None  # the worker to fetch the prompt's pages from
    moved: bool = False  # it has waited on another worker, and goes to the front


class Abort(Tagged, frozen=True):
    id: str


class AddPeer(Tagged, frozen=True):
    """To decode: there is this prefill worker."""

    peer_metadata: PeerMetadata
    endpoint: str


class RemovePeer(Tagged, frozen=True):
    """This peer is gone for good."""

    name: str


# Worker to router


class JobOutput(Tagged, frozen=True):
    """What one step yielded for one request. The first, and only the first, has `origin`."""

    id: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    prefill_stats: PrefillStats | None = None
    num_draft_tokens: int = 0  # that the step verified
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []  # from the second token on. Siblings' outputs lack them.
    error: str = ""


class WorkerStatus(Tagged, frozen=True):
    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    pages_total: int = 0
    open_transfers: int = 0
    preemptions: int = 0
    fallbacks: int = 0
    eager_steps: int = 0  # with blocks, that none of its graphs could serve
    step_s: int = 0  # how long the present step has taken so far
    unreachable: frozenset[str] = frozenset()  # prefill workers that have fallen silent


# The hand-off, in order. Decode sends Fetch, Ping, Confirm and Cancel.


class LeaseId(Record, frozen=True):
    request: str
    attempt: int
    incarnation: str  # of the prefill worker


class Fetch(Tagged, frozen=True):
    """Compute this prompt. Decode has reserved its pages."""

    lease: LeaseId
    job: Job
    wanted_from: dict[str, int]  # by cache group: the index of the first page that decode lacks


class PageRun(Record, frozen=True):
    """Pages at consecutive positions of one request."""

    group: str
    first_index: int
    pages: list[int]


class Offer(Tagged, frozen=True):
    """These pages are finished, and may be read. The last has each choice's first token."""

    lease: LeaseId
    runs: list[PageRun]
    first_outputs: list[JobOutput] = []


class Heartbeat(Tagged, frozen=True):
    """Prefill is alive, and these prompts are still in its queue or its steps."""

    leases: list[LeaseId]


class Ping(Tagged, frozen=True):
    """To a prefill worker that has fallen silent. It answers with `Heartbeat`."""


class Confirm(Tagged, frozen=True):
    """Every read has ended. Did the lease stand until now?"""

    lease: LeaseId


class Confirmed(Tagged, frozen=True):
    lease: LeaseId
    stood: bool


class Cancel(Tagged, frozen=True):
    lease: LeaseId


Message = (
    Hello
    | Submit
    | Abort
    | AddPeer
    | RemovePeer
    | Ping
    | JobOutput
    | WorkerStatus
    | Fetch
    | Offer
    | Heartbeat
    | Confirm
    | Confirmed
    | Cancel
)

_decoder = msgspec.msgpack.Decoder(list[Message])


def encode(messages: list[Message]) -> bytes:
    return msgspec.msgpack.encode(messages)


def decode(frame: bytes) -> list[Message]:
    """Raises `msgspec.DecodeError` on a frame that is not ours."""
    return _decoder.decode(frame)
