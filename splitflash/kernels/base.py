"""The op interface. Models call these ops and know no back end.

Activations have the model's dtype, and ops accumulate in float32. Index tensors are int64. Every
tensor is contiguous unless an op says otherwise. An op changes only a cache, a ledger, or, if it
returns nothing, its first argument.

A cache is one tensor, `[page, kv_head, layer, k/v, token, dim]`, seen as one space of rows:
position `p` of a sequence is row `table[p // page_size] * page_size + p % page_size`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from splitflash.kernels.quantized import Quantized, Weight

UNLISTED = -1000.0  # the score of a token that is never drafted, unless a grammar allows no other


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMSNorm over the last dimension."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight in the layout of the back end that packed it. Only that back end reads it."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool
    quantized: Quantized | None = field(default=None, kw_only=True)  # whose codes `data` is


@dataclass(frozen=True, slots=True)
class MoEGate:
    """How a token's logits choose its experts, and their shares of its result."""

    chosen: int
    normalized: bool  # the shares add up to 1, before `scale`
    scale: float = 1.0
    # With it, scores are sigmoids and not a softmax. It counts for the choice, not for the shares.
    bias: Tensor | None = None  # [expert] float32
    groups: int = 1  # only the best groups are chosen from, by the sum of each one's best two
    groups_chosen: int = 1


class ExpertChoices(NamedTuple):
    ids: Tensor  # [token, choice], the best first
    shares: Tensor  # float32


@dataclass(frozen=True, slots=True)
class Shortlist:
    """The part of a head that a drafter scores."""

    common: Matrix  # for the lowest ids
    ids: Tensor  # [slot, place]: each request's own. A common one marks a free place.
    rows: Tensor  # [slot, place, hidden], their weights
    vocab_size: int


@dataclass(frozen=True, slots=True)
class Rotary:
    """What happens to queries and keys between their projection and attention."""

    table: Tensor  # [position, rotated dim] float32: the cosines, then the sines
    q_norm: Norm | None  # per head, before the rotation
    k_norm: Norm | None


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Ragged sequences over one cache. A sequence's queries are its last positions."""

    query_start_loc: Tensor  # [sequence + 1], into the tokens
    seq_lens: Tensor  # [sequence], the queries included
    first_visible: Tensor  # [sequence]: earlier positions are hidden. At most the first query's.
    request_slots: Tensor  # [sequence], each one's line of `table`
    block_table: Tensor  # [slot, page index] -> page
    positions: Tensor  # [token]
    slot_mapping: Tensor  # [token], where each one's K and V are stored
    max_query_len: int  # of any one sequence, so that a launch needs no read from the device


@dataclass(frozen=True, slots=True)
class SlotState:
    """Where each slot stands, and the slots of some sequences. The last slot is for padding."""

    lengths: Tensor  # [slot]: positions with target KV, and so with draft KV
    anchors: Tensor  # [slot]: the last token sampled, which has no KV yet
    slots: Tensor  # [sequence]


class CacheView(NamedTuple):
    """One cache group's pages, and where the sequences of this step lie in them."""

    pages: Tensor
    metadata: AttentionMetadata


Caches = Mapping[str, CacheView]
"""The cache groups that a forward pass uses, by name. Groups of one pool may share metadata."""

Forward = Callable[..., list[Tensor]]


class Kernels(Protocol):
    name: str
    fuses_products: bool  # a norm or a residual costs less inside `linear` than in `add_norm`

    def pack(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False, exact: bool = True
    ) -> Matrix:
        """Prepare an `[outputs, inputs]` weight, once.

        A gated weight is the gate's rows and then the up projection's, and has half as many
        outputs as rows. Unless `exact`, it may be rounded to fewer bits, and is no embedding.
        A quantized one stays as small as it is.
        """

    def pack_experts(self, weights: Iterable[Weight], *, gated: bool = False) -> Matrix:
        """Weights of one shape and kind, for `experts`."""

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        """Rows of a packed weight, so that a tied head is held only once."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalize `[token, width]`."""

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Their sum, and its norm."""

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + matrix(norm(x))`, where a gated matrix gives `silu(gate) * up`."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`matrix(x)` in float32."""

    def route(self, logits: Tensor, router: MoEGate) -> ExpertChoices:
        """From float32 `[token, expert]`."""

    def experts(
        self, x: Tensor, routing: ExpertChoices, gate_up: Matrix, down: Matrix, first: int
    ) -> Tensor:
        """Each token's sum of `share * down(gate_up(x))`, over those of its experts that are here.

        The matrices are of consecutive experts, from the id `first`.
        """

    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, batch: AttentionMetadata
    ) -> Tensor:
        """Norm and rotate Q and K, store K and V at `batch.slot_mapping`, and return Q.

        `qkv` is `[token, (heads + 2 * kv_heads) * head_dim]`, and may be a slice of the columns of
        a wider tensor. Q is `[token, heads, head_dim]`. A drafter's context has no query heads.
        """

    def store_layers(
        self, kv: Tensor, rotary: Rotary, cache: Tensor, batch: AttentionMetadata
    ) -> None:
        """`rope_store` without queries, for every layer. The norm's weight has a row for each."""

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        batch: AttentionMetadata,
        causal: bool,
        window: int | None,
    ) -> Tensor:
        """Paged attention with grouped heads, giving `[token, heads * head_dim]`.

        A query sees the keys from `first_visible` to its sequence's end, or to itself if `causal`,
        that are less than `window` positions away. Rows that no query of the sequence sees may
        hold anything, NaN included. The result does not depend on page size or placement.
        """

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Each `[token, width]`, side by side."""

    def store_hidden_states(
        self, states: Tensor, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        """Store each token's state in a per-token cache, `[page, part, token, dim]`.

        Returns that of the position before each token, or zeros where that is hidden.
        """

    def load_hidden_states(self, width: int, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        """`[sequence, width]`: what `keep` would return for each first query."""

    def shortlist_logits(self, x: Tensor, shortlist: Shortlist, slots: Tensor) -> Tensor:
        """Float32 `[row, vocab]`, `UNLISTED` off the list. Each of `slots` has as many rows."""

    def peak_probability(self, scores: Tensor) -> Tensor:
        """The highest value in the softmax of each float32 row."""

    def replay(self, forward: Forward, caches: Caches, *inputs: Tensor) -> list[Tensor]:
        """`forward(caches, *inputs)`, which a back end may record once for each shape.

        So `forward` may only chain the ops above, and take views of their results. Its own last
        until it is next replayed. `add_norm`, `route` and `experts` cannot be recorded.
        """

    def apply_temperature(
        self, scores: Tensor, temperatures: Tensor, floors: Tensor | None
    ) -> None:
        """Apply each sequence's temperature to float32 `[sequence, slot, vocab]`, up to a constant.

        Scores further below the peak than `floors`, the log of min-p, become -inf. At temperature 1
        the others keep their bits.
        """

    def apply_top_k_top_p(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        """Set to -inf the float32 `[row, vocab]` scores that top-k, and then top-p, leave out.

        `top_k` (0 for all) and `top_p` (float32) are per row. Ties with the last kept score stay.
        """

    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor:
        """The first argmax of float32 `[sequence, slot, vocab]`, with Gumbel noise where `noisy`.

        With the noise, that is a sample from the softmax. `seeds`, `counters` and `noisy` (bool)
        are per sequence, and `noise.by_slot` gives each slot its counter.
        """

    def rejection_sample(
        self,
        picks: Tensor,
        scores: Tensor,
        drafts: Tensor,
        draft_scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        rejecting: Tensor,
    ) -> None:
        """Where `rejecting`, redo the `picks` that were drawn from `scores`, by rejection sampling.

        With probability p(x) / q(x), a slot's pick becomes its draft x. Otherwise it is drawn from
        max(p - q, 0), and later picks mean nothing. There is one more slot than there are drafts.
        """

    def count_accepted(
        self, picks: Tensor, drafts: Tensor, slot_state: SlotState | None = None
    ) -> Tensor:
        """How many picks stand: those that equal their drafts, up to one that does not, and it.

        Given a ledger, it also calls `advance_slots`.
        """

    def advance_slots(
        self, slot_state: SlotState, counts: Tensor, picks: Tensor | None = None
    ) -> None:
        """Add to each length, and take the last pick that stands as the anchor.

        The padding slot stays empty. Left to grow, it would walk off the end of its table.
        """
