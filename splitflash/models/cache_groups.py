"""The cache groups: what the layers of a model or a drafter keep of a request's tokens.

A group is plain data, and each group's pages are one tensor. Groups are named only here. The
scheduler, the KV cache manager, the handshake and the transfer loop over whatever groups there are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from splitflash.models.spec import Architecture

DRAFT_KV = "draft"
DRAFT_HIDDEN_STATES = "draft_hidden_states"
RECORDED_HIDDEN_STATES = "recorded_hidden_states"
RECURRENT_STATE = "target_state"
CONV_STATE = "target_conv_state"
# This is passed beside the two state groups, but has a row for each request slot and no pages.
PENDING_INPUTS = "pending_inputs"


class CacheKind(StrEnum):
    FULL = "full"  # K and V of every token
    WINDOW = "window"  # K and V, of which attention reads only the last `window` tokens
    PER_TOKEN = "per_token"  # any other vector for each token, such as a hidden state
    STATE = "state"  # what a recurrent layer keeps of all tokens so far. A page is one whole state.


@dataclass(frozen=True)
class CacheGroup:
    """Layers that keep the same shape of data, and need it equally long."""

    name: str
    kind: CacheKind
    # Ranks split a page by heads. A per-token vector is cut into so many equal parts.
    num_heads: int
    head_dim: int
    # These layers of the model store their K and V, or their state, here, in this order.
    layer_ids: tuple[int, ...] = ()
    # A query needs only the tokens that are less than this far back. None means all of them.
    window: int | None = None
    # Only the drafter reads such a group. Without its pages, answers stay right and acceptance
    # falls, so a request may lack them for its prompt.
    for_drafter: bool = False
    # A drafter makes a token's entry from the entries of so many tokens before it. None means all.
    lookback: int | None = 0
    state_rows: int = 0  # a state has so many vectors for each head and layer
    dtype: str | None = None  # if it is not the model's

    def page_shape(self, page_size: int, world_size: int = 1) -> tuple[int, ...]:
        """Return the shape of one rank's part of a page.

        Heads come first, so that any run of a page's heads is one NIXL descriptor.
        """
        num_local_heads = max(1, self.num_heads // world_size)
        if self.kind is CacheKind.PER_TOKEN:
            return (num_local_heads, page_size, self.head_dim)
        if self.kind is CacheKind.STATE:
            return (num_local_heads, len(self.layer_ids), self.state_rows, self.head_dim)
        return (num_local_heads, len(self.layer_ids), 2, page_size, self.head_dim)


class CacheLocation(NamedTuple):
    """Says where one layer's KV is: in which group, and at which index among its layers."""

    group_name: str
    layer_index: int


def target_groups(architecture: Architecture) -> tuple[CacheGroup, ...]:
    """Return the groups that the target's layers keep."""
    return (*_kv_groups(architecture), *_state_groups(architecture))


def _kv_groups(architecture: Architecture) -> tuple[CacheGroup, ...]:
    """Return a group for each combination of window and KV shape."""
    layer_ids_by_key: dict[tuple[int | None, int, int], list[int]] = {}
    for layer_id, attention in architecture.attention_specs.items():
        key = (attention.window, attention.num_kv_heads, attention.head_dim)
        layer_ids_by_key.setdefault(key, []).append(layer_id)

    groups: dict[str, CacheGroup] = {}
    for (window, num_kv_heads, head_dim), layer_ids in layer_ids_by_key.items():
        name = "target" if window is None else f"target_window_{window}"
        if name in groups:  # earlier layers have the same window, but another KV shape
            name += f"_{num_kv_heads}x{head_dim}"
        groups[name] = CacheGroup(
            name=name,
            kind=CacheKind.FULL if window is None else CacheKind.WINDOW,
            num_heads=num_kv_heads,
            head_dim=head_dim,
            layer_ids=tuple(layer_ids),
            window=window,
        )
    return tuple(groups.values())


def _state_groups(architecture: Architecture) -> tuple[CacheGroup, ...]:
    """Return the two groups of the gated delta nets, if there are any."""
    specs = architecture.delta_net_specs
    if not specs:
        return ()
    (spec,) = set(specs.values())  # no model mixes shapes
    recurrent_state = CacheGroup(
        name=RECURRENT_STATE,
        kind=CacheKind.STATE,
        num_heads=spec.num_value_heads,
        head_dim=spec.value_dim,
        layer_ids=tuple(specs),
        state_rows=spec.key_dim,
        dtype="float32",
    )
    conv_state = CacheGroup(
        name=CONV_STATE,
        kind=CacheKind.STATE,
        num_heads=spec.num_key_heads,
        head_dim=spec.channels_per_key_head,
        layer_ids=tuple(specs),
        state_rows=spec.conv_kernel_size - 1,
    )
    return recurrent_state, conv_state


def pending_inputs_shape(
    architecture: Architecture, num_tokens: int, world_size: int
) -> tuple[int, int, int]:
    """Return `[layer, token, input]`: what a rank keeps of a request's unverified tokens."""
    specs = architecture.delta_net_specs
    (spec,) = set(specs.values())
    num_inputs = spec.num_key_heads * spec.channels_per_key_head + 2 * spec.num_value_heads
    return len(specs), num_tokens, num_inputs // world_size


def draft_kv_groups(
    architecture: Architecture, window: int | None, lookback: int | None
) -> tuple[CacheGroup, ...]:
    """Return a group for each KV shape of a drafter's layers. The first is `DRAFT_KV`.

    Only a smaller Gemma 4 that drafts for a larger one has more than one shape.
    """
    layer_ids_by_shape: dict[tuple[int, int], list[int]] = {}
    for layer_id, attention in architecture.attention_specs.items():
        shape = (attention.num_kv_heads, attention.head_dim)
        layer_ids_by_shape.setdefault(shape, []).append(layer_id)
    return tuple(
        CacheGroup(
            name=DRAFT_KV if 0 in layer_ids else f"{DRAFT_KV}_{num_kv_heads}x{head_dim}",
            kind=CacheKind.FULL if window is None else CacheKind.WINDOW,
            num_heads=num_kv_heads,
            head_dim=head_dim,
            layer_ids=tuple(layer_ids),
            window=window,
            for_drafter=True,
            lookback=lookback,
        )
        for (num_kv_heads, head_dim), layer_ids in layer_ids_by_shape.items()
    )


def draft_hidden_states_group(architecture: Architecture, window: int | None) -> CacheGroup:
    """Return the group in which EAGLE-3 and MTP keep each token's hidden state.

    A state is cut into as many parts as there are KV heads, so that ranks split it as they split
    the KV. The last part is padded.
    """
    num_kv_heads = architecture.layers[0].attention.num_kv_heads
    return CacheGroup(
        name=DRAFT_HIDDEN_STATES,
        kind=CacheKind.PER_TOKEN,
        num_heads=num_kv_heads,
        head_dim=-(-architecture.hidden_size // num_kv_heads),
        window=window,
        for_drafter=True,
    )


def recorded_hidden_states_group(architecture: Architecture, num_layers: int) -> CacheGroup:
    """Return the group in which training records the outputs of some of the target's layers."""
    return CacheGroup(
        name=RECORDED_HIDDEN_STATES,
        kind=CacheKind.PER_TOKEN,
        num_heads=num_layers,
        head_dim=architecture.hidden_size,
    )


def locate_layer(groups: Sequence[CacheGroup], layer_id: int) -> CacheLocation:
    """Find the group that holds a layer's KV or state. Both state groups list the same layers."""
    group = next(group for group in groups if layer_id in group.layer_ids)
    return CacheLocation(group.name, group.layer_ids.index(layer_id))
