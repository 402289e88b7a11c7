"""Resolves a role's settings for the cache tiers."""

from pathlib import Path

from splitflash.assembly.draft_layout import DraftLayout
from splitflash.config.schema import Config, KVCache, RoleName
from splitflash.drafters.base import DrafterSpec
from splitflash.engine.spec import EngineSpec, TierSpec

_GIB = 1 << 30


def resolve_tiers(
    settings: KVCache, drafter: DrafterSpec | None, layout: DraftLayout | None
) -> TierSpec:
    """A tier restores pages to the prefix cache. So a role that can reuse no prefix gets none."""
    has_uncached_draft_kv = layout is not None and layout.name != "paired"
    recomputes_whole_prompts = has_uncached_draft_kv and drafter and drafter.window is None
    if not settings.prefix_reuse or recomputes_whole_prompts:
        return TierSpec()
    disk_path = settings.disk_path
    # A worker may have another working directory than the launcher, but `~` is its own host's.
    if disk_path and not disk_path.startswith("~"):
        disk_path = str(Path(disk_path).absolute())
    return TierSpec(
        host_bytes=round(settings.host_gib * _GIB),
        disk_path=disk_path,
        disk_bytes=round(settings.disk_gib * _GIB),
    )


def notes_on_tiers(config: Config, engines: dict[RoleName, EngineSpec]) -> list[str]:
    """Name the tiers' settings that have no effect."""
    notes = []
    for role, spec in engines.items():
        settings = config.role(role).kv_cache
        if (settings.host_gib or settings.disk_path) and spec.tiers == TierSpec():
            reason = "it can reuse no prefix with its layout of draft KV"
            if not settings.prefix_reuse:
                reason = "kv_cache.prefix_reuse is off"
            notes.append(f"A {role} worker has no cache tier, since {reason}.")
        elif settings.host_gib and spec.device == "cpu":
            notes.append(
                "kv_cache.host_gib has no effect on a CPU, whose KV cache is in host memory "
                "already. Raise kv_cache.max_tokens to cache more, or set kv_cache.disk_path."
            )
    all_settings = [config.role(role).kv_cache for role in engines]
    has_disk_gib = any(settings.disk_gib != KVCache().disk_gib for settings in all_settings)
    if has_disk_gib and not any(settings.disk_path for settings in all_settings):
        notes.append("kv_cache.disk_gib has no effect without kv_cache.disk_path.")
    return list(dict.fromkeys(notes))  # both roles may have the same
