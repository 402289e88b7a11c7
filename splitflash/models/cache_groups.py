"""The cache groups: what the layers of a model or a drafter keep for each token.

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


class CacheKind(StrEnum):
    FULL = "full"  # K and V of every token
    WINDOW = "window"  # K and V, of which attention reads only the last `window` tokens
    PER_TOKEN = "per_token"  # any other vector for each token, such as a hidden state


@dataclass(frozen=True)
class CacheGroup:
    """Layers that keep the same shape of data for each token, and need it equally long."""

    name: str
    kind: CacheKind
    # Ranks split a page by heads. A per-token vector is cut into so many equal parts.
    num_heads: int
    head_dim: int
    # These layers of the model store their K and V here, in this order.
    layer_ids: tuple[int, ...] = ()
    # A query needs only the tokens that are less than this far back. None means all of them.
    window: int | None = None
    # Only the drafter reads such a group. Without its pages, answers stay right and acceptance
    # falls, so a request may lack them for its prompt.
    for_drafter: bool = False
    # A drafter makes a token's entry from the entries of so many tokens before it. None means all.
    lookback: int | None = 0

    def page_shape(self, page_size: int, world_size: int = 1) -> tuple[int, ...]:
        """Return the shape of one rank's part of a page.

        Heads come first, so that any run of a page's heads is one NIXL descriptor.
        """
        num_local_heads = max(1, self.num_heads // world_size)
        if self.kind is CacheKind.PER_TOKEN:
            return (num_local_heads, page_size, self.head_dim)
        return (num_local_heads, len(self.layer_ids), 2, page_size, self.head_dim)


class CacheLocation(NamedTuple):
    """Says where one layer's KV is: in which group, and at which index among its layers."""

    group_name: str
    layer_index: int


def target_groups(architecture: Architecture) -> tuple[CacheGroup, ...]:
    """Return a group for each combination of window and KV shape among the target's layers."""
    layer_ids_by_key: dict[tuple[int | None, int, int], list[int]] = {}
    for layer_id, layer in enumerate(architecture.layers):
        key = (layer.mixer.window, layer.mixer.num_kv_heads, layer.mixer.head_dim)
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


def draft_kv_group(
    architecture: Architecture, window: int | None, lookback: int | None
) -> CacheGroup:
    """Return the one group that holds the K and V of all a drafter's layers."""
    kv_shapes = {(layer.mixer.num_kv_heads, layer.mixer.head_dim) for layer in architecture.layers}
    ((num_kv_heads, head_dim),) = kv_shapes  # no drafter mixes shapes
    return CacheGroup(
        name=DRAFT_KV,
        kind=CacheKind.FULL if window is None else CacheKind.WINDOW,
        num_heads=num_kv_heads,
        head_dim=head_dim,
        layer_ids=tuple(range(len(architecture.layers))),
        window=window,
        for_drafter=True,
        lookback=lookback,
    )


def draft_hidden_states_group(architecture: Architecture, window: int | None) -> CacheGroup:
    """Return the group in which EAGLE-3 and MTP keep each token's hidden state.

    A state is cut into as many parts as there are KV heads, so that ranks split it as they split
    the KV. The last part is padded.
    """
    num_kv_heads = architecture.layers[0].mixer.num_kv_heads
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
    """Find the one group that holds a layer's KV."""
    (group,) = (group for group in groups if layer_id in group.layer_ids)
    return CacheLocation(group.name, group.layer_ids.index(layer_id))
