"""Decides where draft KV lives and how it travels: what `auto` picks, and what is refused.

The choice and the refusals are made together, from the same facts, so that they cannot disagree.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from splitflash.config.schema import DraftTransfer, Layout, RoleName, Speculative
from splitflash.errors import SetupError

T = TypeVar("T")


@dataclass(frozen=True)
class DraftRequirements:
    """Holds what one role with a drafter asks for, and what its kernels can do."""

    settings: Speculative
    window: int | None
    target_page_size: int
    verified_page_sizes: frozenset[int]  # at which the drafter's attention passed its check


@dataclass(frozen=True)
class DraftLayout:
    name: Layout
    page_size: int
    transfer: DraftTransfer
    reason: str | None = None  # says why `auto` left its usual choice


def choose_draft_layout(
    roles: Mapping[RoleName, DraftRequirements], transfer: str | None
) -> DraftLayout:
    """Choose one layout for the roles that have a drafter, of which decode is one.

    `transfer` is the setting `transfer.draft_kv`, or None if there is no prefill worker.
    """
    any_dense = any(role.settings.kv_layout == "dense" for role in roles.values())
    if any_dense and transfer in ("full", "window"):
        raise SetupError(
            f"speculative.kv_layout=dense clashes with transfer.draft_kv={transfer}: a dense arena "
            "has no pages to send. Set transfer.draft_kv=off, or use a paired or unpaired layout."
        )
    travels = "prefill" in roles and transfer not in (None, "off") and not any_dense
    # The roles have to agree only if draft KV travels between them.
    peers = list(roles.values()) if travels else [roles["decode"]]

    settings = [peer.settings for peer in peers]
    window = _agreed("speculative.window", [peer.window for peer in peers])
    layout = _agreed(
        "speculative.kv_layout", [own.kv_layout for own in settings if own.kv_layout != "auto"]
    )
    asked_size = _agreed(
        "speculative.page_size", [own.page_size for own in settings if own.page_size]
    )
    target_size = peers[0].target_page_size
    verified = frozenset.intersection(*(peer.verified_page_sizes for peer in peers))

    if layout == "paired":
        _check_paired(transfer, asked_size, target_size)
    if transfer == "window" and window is None:
        raise SetupError(
            "transfer.draft_kv=window needs a window, and this drafter sees its whole context. "
            "Set speculative.window, or transfer.draft_kv=full."
        )
    fixed_size = target_size if layout == "paired" else asked_size
    page_size = _choose_page_size(fixed_size, target_size, verified)

    reason = None
    if layout is None:
        if page_size != target_size and asked_size is None:
            reason = f"the drafter's kernels are not verified for pages of {target_size} here"
        elif page_size != target_size:
            reason = "speculative.page_size differs from kv_cache.page_size"
        elif transfer == "window":
            reason = "a paired pool cannot send only the window"
        layout = "unpaired" if reason else "paired"

    if not travels:
        return DraftLayout(layout, page_size, "off", reason)
    if transfer == "full" or layout == "paired" or window is None:
        return DraftLayout(layout, page_size, "full", reason)
    return DraftLayout(layout, page_size, "window", reason)


def _agreed(key: str, values: list[T]) -> T | None:
    """Return the one value that the roles give a setting, or None if neither gives any."""
    if len(set(values)) > 1:
        raise SetupError(
            f"prefill and decode disagree on {key} ({values[0]} against {values[1]}), so draft KV "
            "cannot travel. Give both the same, or set transfer.draft_kv=off."
        )
    return values[0] if values else None


def _check_paired(transfer: str | None, size: int | None, target_size: int) -> None:
    if transfer == "window":
        raise SetupError(
            "speculative.kv_layout=paired clashes with transfer.draft_kv=window: the earlier draft "
            "pages would never arrive, yet be offered for reuse with their target pages. Set "
            "speculative.kv_layout=unpaired, or transfer.draft_kv=full."
        )
    if size not in (None, target_size):
        raise SetupError(
            f"speculative.kv_layout=paired clashes with speculative.page_size={size}: paired pages "
            f"have kv_cache.page_size={target_size}. Set speculative.kv_layout=unpaired."
        )


def _choose_page_size(fixed: int | None, target_size: int, verified: frozenset[int]) -> int:
    """Return the fixed size if there is one, or else the verified size nearest to the target's."""
    if not verified:
        raise SetupError(
            "the drafter's kernels are verified for no page size on this device. "
            "Set kernels.backend=reference, or --draft none."
        )
    if fixed is None:
        return min(verified, key=lambda size: (abs(size - target_size), size))
    if fixed not in verified:
        raise SetupError(
            f"the drafter's kernels are not verified for pages of {fixed} on this device, only for "
            f"{sorted(verified)}. Leave speculative.kv_layout and speculative.page_size to auto."
        )
    return fixed
