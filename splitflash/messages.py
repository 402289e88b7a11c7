"""Everything that travels over ZeroMQ. A frame is a msgpack list of these typed messages."""

import struct
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

PROTOCOL_VERSION = 6
MAX_TOP_LOGPROBS = 20  # A captured step has room for so many.

FinishReason = Literal["stop", "length", "error"]
Route = Literal["disaggregated", "local"]
TierName = Literal["host", "disk"]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of every part of a message."""


class Tagged(Record, frozen=True, tag=True):
    """The base of every message. Its class name goes on the wire as its tag."""


class SamplingOptions(Record, frozen=True):
    """Says how a token is sampled from its logits. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # signed, 64 bits
    coupled: bool = False  # drafts share the target's noise, in place of rejection sampling


class Constraints(Record, frozen=True):
    """Holds the options that change a token's logits according to the tokens before it."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    grammar: str = ""  # in llguidance's Lark


class Job(Record, frozen=True):
    """Says what to generate for one prompt, like vLLM's `EngineCoreRequest`.

    The router has checked that it fits the model and the KV cache.
    """

    id: str
    prompt_token_ids: list[int]
    max_tokens: int
    sampling: SamplingOptions = SamplingOptions()
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    priority: int = 0  # the lowest is served first, as in vLLM
    constraints: Constraints | None = None
    # These two say how many of the likeliest tokens to list. None asks for no logprobs at all.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # With n above 1, this has the seed of each further choice, by that choice's job id.
    siblings: dict[str, int] = {}
    output_token_ids: list[int] = []  # so far, if the job began on a worker that is gone

    @property
    def grammar(self) -> str:
        return self.constraints.grammar if self.constraints else ""

    def choices(self) -> list["Job"]:
        """Return this job and its siblings. They share a prefill, and part at the first token."""
        others = (
            replace(self, id=id, sampling=replace(self.sampling, seed=seed), siblings={})
            for id, seed in self.siblings.items()
        )
        return [self, *others]


class Logprob(Record, frozen=True, array_like=True):
    """Holds one token's logprob, and the likeliest tokens at its position."""

    value: float
    top_ids: list[int]
    top_values: list[float]
    rank: int = 1  # This is one more than the number of likelier tokens.


class LogprobTable(msgspec.Struct, array_like=True):
    """Holds the logprobs of many tokens in one buffer. A slice of it is a list of `Logprob`.

    As Python objects, a long prompt's logprobs would stall a process whenever it decoded them,
    collected garbage or freed them.
    """

    num_top: int = 0  # Every row lists this many of the likeliest tokens.
    rows: bytearray = bytearray()

    def extend(self, logprobs: list[Logprob]) -> None:
        if logprobs:
            self.num_top = len(logprobs[0].top_ids)
        row_format = self._row_format()
        for logprob in logprobs:
            top = (*logprob.top_ids, *logprob.top_values)
            self.rows += row_format.pack(logprob.value, logprob.rank, *top)

    def __getitem__(self, positions: slice) -> list[Logprob]:
        row_format = self._row_format()
        start, stop, _ = positions.indices(len(self.rows) // row_format.size)
        rows = row_format.iter_unpack(self.rows[start * row_format.size : stop * row_format.size])
        num_top = self.num_top
        return [Logprob(value, top[:num_top], top[num_top:], rank) for value, rank, *top in rows]

    def _row_format(self) -> struct.Struct:
        return struct.Struct(f"<di{self.num_top}i{self.num_top}d")


class PrefillStats(Record, frozen=True):
    """Says how a request's prompt was computed."""

    route: Route
    cached_tokens: int
    queue_s: float  # waiting for admission, and then behind other prompts
    prefill_s: float  # its share, by prompt tokens, of each step that computed a part of it
    handoff_s: float = 0.0  # from the prompt's end to decode's start: what prefill did not hide
    transfer_s: float = 0.0  # with a read in flight, hidden or not
    target_bytes: int = 0
    draft_bytes: int = 0


@dataclass(frozen=True)
class GroupMetadata:
    """Describes a cache group. Pages mean the same on two workers only if all of this is equal."""

    for_drafter: bool
    dtype: str
    page_size: int
    num_layers: int
    num_heads: int
    head_dim: int
    window: int | None
    kind: str
    layout: str
    quantization: str  # what the weights were rounded to as they loaded, or "none"
    weights: str  # a fingerprint of the tensors
    config: str  # a fingerprint of the rest that shapes the values, such as RoPE


@dataclass(frozen=True)
class MemoryRegion:
    """Says where a group's pages lie in one rank's memory. A page has that rank's heads in turn."""

    address: int
    page_bytes: int
    num_pages: int
    gpu: int | None
    first_head: int = 0
    num_heads: int = 1

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.num_heads)


@dataclass(frozen=True)
class AgentMetadata:
    """Holds what a reader needs in order to reach one rank's pages."""

    nixl_metadata: bytes
    regions: dict[str, MemoryRegion]


@dataclass(frozen=True)
class PeerMetadata:
    """Describes a worker to its peers, for the handshake and for their reads."""

    name: str
    incarnation: str  # new with every start of the process
    protocol_version: int
    groups: dict[str, GroupMetadata]  # those that may travel
    agents: list[AgentMetadata]  # by rank
    # Workers that differ in this can be paired, but the last bits of their pages differ.
    arithmetic: str = ""


# Router to worker


class Hello(Tagged, frozen=True):
    """The sender is the router, and wants every `WorkerStatus` from now on."""


class Submit(Tagged, frozen=True):
    job: Job
    prefill_worker: str | None = None  # the worker to fetch the prompt's pages from
    is_failover: bool = False  # it has waited on another worker, and goes to the front


class Abort(Tagged, frozen=True):
    id: str


class AddPeer(Tagged, frozen=True):
    """Tells a decode worker of a prefill worker."""

    peer_metadata: PeerMetadata
    endpoint: str


class RemovePeer(Tagged, frozen=True):
    """This peer is gone for good."""

    name: str


# Supervisor to decode worker, and back


class Probe(Tagged, frozen=True):
    """Asks for a test read from a prefill worker. One of the two workers is not yet ready."""

    peer_metadata: PeerMetadata
    timeout_s: float
    is_timed: bool = False  # the read is then about as large as a prompt's


class TransferRate(Record, frozen=True):
    gib_per_s: float
    is_over_tcp: bool
    remedy: str = ""  # only if GPU memory came over TCP


class ProbeResult(Tagged, frozen=True):
    peer_name: str
    error: str = ""
    rate: TransferRate | None = None  # of a timed read


# Worker to router


class JobOutput(Tagged, frozen=True):
    """Holds what one step yielded for one job. Only the first has `prefill_stats`."""

    id: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    prefill_stats: PrefillStats | None = None
    num_draft_tokens: int = 0  # that the step verified
    logprobs: list[Logprob] = []
    # These begin at the prompt's second token. Siblings' outputs lack them.
    prompt_logprobs: LogprobTable | None = None
    error: str = ""


class PageUsage(Record, frozen=True):
    pages_in_use: int
    pages_total: int
    pool: str = "full"  # the groups of one pool share its pages


class TierStatus(Record, frozen=True, omit_defaults=False):
    """Holds a worker's totals for its cache tiers. docs/metrics.md explains each."""

    hit_tokens: int = 0
    declined_tokens: int = 0
    dropped_pages: int = 0
    damaged_pages: int = 0
    unsaved_pages: int = 0
    loaded_bytes: dict[TierName, int] = {}
    written_bytes: dict[TierName, int] = {}
    used_bytes: dict[TierName, int] = {}


class WorkerStatus(Tagged, frozen=True):
    """A worker sends this when it changes, and once a second as its heartbeat."""

    running: int = 0
    waiting: int = 0  # for admission, or for a turn at prefill
    pages_in_use: int = 0
    pages_total: int = 0
    cache_groups: dict[str, PageUsage] = {}
    limited_by: str | None = None  # the setting that keeps a waiting request from being admitted
    open_transfers: int = 0
    preemptions: int = 0
    fallbacks: int = 0
    eager_steps: int = 0  # that had decodes, and that none of its graphs could serve
    step_s: int = 0  # how long the present step has taken so far
    unreachable: frozenset[str] = frozenset()  # prefill workers that have stopped answering
    tiers: TierStatus | None = None


# The hand-off, in order. Decode sends Fetch, Ping, Confirm and Cancel.


class LeaseId(Record, frozen=True):
    job_id: str
    attempt: int
    incarnation: str  # of the prefill worker


class Fetch(Tagged, frozen=True):
    """Asks a prefill worker to compute a prompt. The sender has reserved its pages."""

    lease: LeaseId
    job: Job
    first_missing_pages: dict[str, int]  # by cache group, the first index that decode lacks


class PageRun(Record, frozen=True):
    """Lists pages at consecutive positions of one request."""

    group: str
    first_index: int
    page_ids: list[int]


class Offer(Tagged, frozen=True):
    """These pages are finished, and may be read. The last has each choice's first token."""

    lease: LeaseId
    runs: list[PageRun]
    first_outputs: list[JobOutput] = []
    # Prefill has computed so many tokens so far. A recurrent state does not show how many it holds.
    num_computed_tokens: int = 0


class Heartbeat(Tagged, frozen=True):
    """Prefill is alive, and these prompts are still in its queue or its steps."""

    leases: list[LeaseId]


class Ping(Tagged, frozen=True):
    """Goes to a prefill worker that has stopped answering. It replies with `Heartbeat`."""


class Confirm(Tagged, frozen=True):
    """Says that every read has ended, and asks whether the lease has stood until now."""

    lease: LeaseId


class Confirmed(Tagged, frozen=True):
    lease: LeaseId
    was_valid: bool  # the lease stood until now, so what was read is sound


class Cancel(Tagged, frozen=True):
    lease: LeaseId


Message = (
    Hello
    | Submit
    | Abort
    | AddPeer
    | RemovePeer
    | Probe
    | ProbeResult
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
    """Return a frame's messages, or raise `msgspec.DecodeError` if it is not ours."""
    return _decoder.decode(frame)
