"""Where draft KV lives and how it travels: what `auto` picks, and what is refused.

The choice and the refusals are made together, from the same facts, so that they cannot disagree.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from splitflash.config.schema import DraftTransfer, Layout, RoleName, Speculative
from splitflash.errors import SetupError

T = TypeVar("T")


@dataclass(frozen=True)
class Wish:
    """What one role with a drafter asks for, and what its kernels can do."""

    settings: Speculative
    window: int | None
    target_page_size: int
    verified: frozenset[int]  # page sizes at which the drafter's kernels are right


@dataclass(frozen=True)
class DraftPlan:
    layout: Layout
    page_size: int
    transfer: DraftTransfer
    reason: str | None = None  # why `auto` left its usual choice


def plan_draft_kv(wishes: Mapping[RoleName, Wish], transfer: str | None) -> DraftPlan:
    """`transfer` is the setting, or None without a prefill worker. Decode has a wish."""
    peers = list(wishes.values())
    dense = any(wish.settings.kv_layout == "dense" for wish in peers)
    if dense and transfer in ("full", "window"):
        raise SetupError(
            f"speculative.kv_layout=dense clashes with transfer.draft_kv={transfer}: a dense arena "
            "has no pages to send. Set transfer.draft_kv=off, or use a paired or unpaired layout."
        )
    travels = "prefill" in wishes and transfer not in (None, "off") and not dense
    if not travels:
        peers = [wishes["decode"]]

    _agreed("speculative.window", [wish.window for wish in peers])
    asked = [wish.settings for wish in peers]
    layout = _agreed("speculative.kv_layout", [s.kv_layout for s in asked if s.kv_layout != "auto"])
    size = _agreed("speculative.page_size", [s.page_size for s in asked if s.page_size])
    window, target_size = peers[0].window, peers[0].target_page_size
    verified = frozenset.intersection(*(wish.verified for wish in peers))

    if layout == "paired":
        _check_paired(transfer, size, target_size)
    if transfer == "window" and window is None:
        raise SetupError(
            "transfer.draft_kv=window needs a window, and this drafter sees its whole context. "
            "Set speculative.window, or transfer.draft_kv=full."
        )
    chosen = _page_size(
        size or (target_size if layout == "paired" else None), target_size, verified
    )
    reason = None
    if layout is None:
        if chosen != target_size and size is None:
            reason = f"the drafter's kernels are not verified for pages of {target_size} here"
        elif chosen != target_size:
            reason = "speculative.page_size differs from kv_cache.page_size"
        elif transfer == "window":
            reason = "a paired pool cannot send only the window"
        layout = "unpaired" if reason else "paired"

    if not travels:
        return DraftPlan(layout, chosen, "off", reason)
    whole = transfer == "full" or layout == "paired" or window is None
    return DraftPlan(layout, chosen, "full" if whole else "window", reason)


def _agreed(key: str, values: list[T]) -> T | None:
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


def _page_size(fixed: int | None, target_size: int, verified: frozenset[int]) -> int:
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
