"""Resolves the settings into each role's exact spec, or refuses them. No weights are read."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from splitflash.assembly.draft_layout import DraftPlan, Wish, plan_draft_kv
from splitflash.assembly.fast_paths import plan_fast_paths
from splitflash.assembly.models import Models
from splitflash.config.schema import Config, DraftTransfer, Role, RoleName
from splitflash.drafters.base import DrafterSpec
from splitflash.engine.cache.memory import cache_bytes
from splitflash.engine.spec import DRAFT, TARGET, EngineSpec, FastPaths, Limits, Paging, pages_for
from splitflash.errors import SetupError
from splitflash.models.spec import Architecture, ModelSpec

Capabilities = Mapping[RoleName, Mapping[str, frozenset[int]]]
"""For each role and cache group, the page sizes that its kernels are verified for."""

# On a CPU, an unsized pool takes this much, or up to four times it to hold one longest sequence.
_POOL_BYTES = 512 << 20
_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class Deployment:
    engines: dict[RoleName, EngineSpec]
    draft_transfer: DraftTransfer
    notes: list[str]  # choices that the operator should hear of
    fast_paths: list[str]  # for the log

    @property
    def max_length(self) -> int:
        """Of a prompt and its answer together."""
        limits = self.engines["decode"].limits
        return min(limits.max_length, _capacity(limits) - limits.lookahead + 1)

    @property
    def max_prompt(self) -> int:
        pools = [_capacity(e.limits) - e.limits.lookahead for e in self.engines.values()]
        return min(self.max_length - 1, *pools)


def page_size_candidates(config: Config) -> frozenset[int]:
    roles = [config.role(role) for role in config.roles]
    asked = {
        size for r in roles for size in (r.kv_cache.page_size, r.speculative.page_size) if size
    }
    return frozenset({16, 32, 64, 128, 256} | asked)


def resolve_dtype(config: Config, models: Models) -> str:
    return models.target.dtype if config.dtype == "auto" else config.dtype


def resolve(
    config: Config,
    models: Models,
    device: str | None = None,
    capabilities: Capabilities | None = None,
    room: Mapping[RoleName, int] | None = None,
) -> Deployment:
    """What is not known yet stands in the way of nothing: enough for an early refusal.

    `room` is the bytes that each role's GPUs have left for its pools.
    """
    device = device or ("cuda" if config.kernels.require else "cpu")
    device = device if config.device == "auto" else config.device
    roles = {name: config.role(name) for name in config.roles}
    anything = dict.fromkeys((TARGET, DRAFT), page_size_candidates(config))
    capabilities = capabilities or dict.fromkeys(roles, anything)
    _check_topology(config)
    _check_page_sizes(roles, capabilities)

    plan, drafters, notes = None, {}, []
    if "decode" in models.drafters:
        wishes = {
            name: Wish(
                roles[name].speculative,
                drafter.window,
                roles[name].kv_cache.page_size,
                capabilities[name][DRAFT],
            )
            for name, drafter in models.drafters.items()
            if name in roles
        }
        plan = plan_draft_kv(wishes, config.transfer.draft_kv if "prefill" in roles else None)
        # Prefill has no use for draft KV that stays where it is.
        drafters = {
            name: drafter
            for name, drafter in models.drafters.items()
            if name == "decode" or plan.transfer != "off"
        }
        notes = _notes(plan, drafters, roles)
    elif idle := _settings_for_a_drafter(config):
        notes.append(f"Decode has no drafter, so these have no effect: {', '.join(idle)}.")

    engines, lines = {}, []
    for name, role in roles.items():
        fast, line = plan_fast_paths(config, name, device, name in drafters)
        engine = partial(_engine, config, name, models, drafters.get(name), plan, device, fast)
        _check_sharding(name, role.tensor_parallel, models.target, drafters.get(name))
        tokens = role.kv_cache.max_tokens
        if tokens is None and room:
            tokens = _tokens_within(engine, name, room[name])
        engines[name] = engine(tokens)
        lines.append(line)
    deployment = Deployment(engines, plan.transfer if plan else "off", notes, lines)
    if deployment.max_length < engines["decode"].limits.max_length:
        notes.append(
            f"The KV cache holds requests of up to {deployment.max_length} tokens, fewer than "
            "max_model_len. Raise kv_cache.max_tokens for longer ones."
        )
    return deployment


def _check_topology(config: Config) -> None:
    if config.decode.replicas == 0:
        raise SetupError("decode.replicas is 0, but every topology needs a decode worker")


def _check_sharding(
    name: RoleName, ranks: int, model: ModelSpec, drafter: DrafterSpec | None
) -> None:
    sharded = [own for own in (model, drafter) if own]
    for own in sharded:
        if obstacle := own.architecture.obstacle(ranks):
            counts = range(1, model.architecture.num_heads + 1)
            fitting = [n for n in counts if not any(s.architecture.obstacle(n) for s in sharded)]
            way_out = ", or --draft none" * (own is drafter)
            raise SetupError(
                f"{name}.tensor_parallel={ranks} does not divide the {obstacle} of "
                f"{own.checkpoint.name}. Use one of {fitting}{way_out}."
            )


def _check_page_sizes(roles: dict[RoleName, Role], capabilities: Capabilities) -> None:
    sizes = {name: role.kv_cache.page_size for name, role in roles.items()}
    if len(set(sizes.values())) > 1:
        raise SetupError(
            f"prefill and decode disagree on kv_cache.page_size ({sizes['prefill']} against "
            f"{sizes['decode']}), and pages travel whole. Set it once, for both."
        )
    for name, size in sizes.items():
        if size not in (verified := capabilities[name][TARGET]):
            way_out = f"one of {sorted(verified)}" if verified else "kernels.backend=reference"
            raise SetupError(
                f"{name}'s kernels are not verified for kv_cache.page_size={size} on this device. "
                f"Use {way_out}."
            )


def _settings_for_a_drafter(config: Config) -> list[str]:
    changed = config.role("decode").speculative.model_dump(exclude_defaults=True)
    harmless = ("model", "method", "adaptive", "verification")
    keys = [f"speculative.{key}" for key in changed if key not in harmless]
    return keys + ["transfer.draft_kv"] * (config.transfer.draft_kv in ("full", "window"))


def _notes(
    plan: DraftPlan, drafters: dict[RoleName, DrafterSpec], roles: dict[RoleName, Role]
) -> list[str]:
    notes = []
    if plan.reason:
        notes.append(
            f"Draft KV is in an unpaired pool, with pages of {plan.page_size}: {plan.reason}."
        )
    if "prefill" in roles and plan.transfer == "off":
        notes.append("The prompt's draft KV does not travel, which lowers acceptance.")
    computer: RoleName = "prefill" if "prefill" in roles else "decode"
    unwindowed = computer in drafters and drafters[computer].window is None
    if plan.layout != "paired" and unwindowed and roles[computer].kv_cache.prefix_reuse:
        notes.append(
            f"No prefix can be reused: draft KV in the {plan.layout} layout is not cached, and "
            "this drafter sees its whole context. Set speculative.window, or use the paired layout."
        )
    return notes


def _engine(
    config: Config,
    name: RoleName,
    models: Models,
    drafter: DrafterSpec | None,
    plan: DraftPlan | None,
    device: str,
    fast: FastPaths,
    tokens: int | None,
) -> EngineSpec:
    role, model, dtype = config.role(name), models.target, resolve_dtype(config, models)
    scheduler, page_size = role.scheduler, role.kv_cache.page_size
    length = config.max_model_len or model.max_positions
    if length > model.max_positions:
        raise SetupError(
            f"max_model_len is {length}, but {config.model} has {model.max_positions} positions"
        )
    drafts, max_decode_tokens = 0, int(name == "decode")
    if drafter and name == "decode":
        drafts = role.speculative.num_speculative_tokens or drafter.num_draft_tokens
        max_decode_tokens = max(drafts + 1, drafter.rows(drafts))
    overlap = device == "cuda" if scheduler.overlap == "auto" else scheduler.overlap
    steps_in_flight = 2 if overlap else 1
    lookahead = max_decode_tokens * steps_in_flight

    if tokens is None:
        budget = _POOL_BYTES // _token_bytes(model.architecture, dtype)
        tokens = max(budget, min(length + lookahead + page_size, 4 * budget))
        tokens = min(tokens, scheduler.max_running * (length + lookahead + page_size))
    target = Paging(page_size, tokens // page_size)
    if target.pages * page_size <= lookahead:
        raise SetupError(
            f"{name}'s kv_cache.max_tokens={tokens} holds no request. "
            f"Raise it to {pages_for(lookahead + 1, page_size) * page_size} or more."
        )

    draft = None
    if drafter and plan:
        window = drafter.window
        kept = length if window is None or plan.transfer == "full" else min(window, length)
        draft = _draft_paging(plan, target, drafter, kept + lookahead, scheduler.max_running)
    batch_tokens = scheduler.max_batch_tokens or _BATCH_TOKENS[device]
    limits = Limits(
        max_batch_tokens=batch_tokens,
        prefill_chunk=scheduler.prefill_chunk or batch_tokens,
        max_running=scheduler.max_running,
        max_length=length,
        target=target,
        draft=draft,
        layout=plan.layout if draft and plan else "paired",
        max_draft_tokens=drafts,
        max_decode_tokens=max_decode_tokens,
        steps_in_flight=steps_in_flight,
        prefix_reuse=role.kv_cache.prefix_reuse,
        pad_batches=fast.graphs or scheduler.pad_batches is True,
    )
    return EngineSpec(
        model, drafter, limits, dtype, device, role.speculative.adaptive, fast, role.tensor_parallel
    )


def _tokens_within(engine: Callable[[int | None], EngineSpec], name: RoleName, room: int) -> int:
    """The largest target pool that fits, with the draft pool that goes with it."""
    limits = engine(None).limits
    size = limits.target.page_size
    sizes = range(pages_for(limits.lookahead + 1, size) * size, 1 << 31, size)
    fitting = bisect.bisect(sizes, room, key=lambda tokens: cache_bytes(engine(tokens)))
    if not fitting:
        raise SetupError(
            f"the weights and the largest step leave {name} no GPU memory for a KV cache. Lower "
            "scheduler.max_batch_tokens or scheduler.max_running, or raise "
            f"kv_cache.gpu_memory_fraction or {name}.tensor_parallel."
        )
    return sizes[fitting - 1]


def _draft_paging(
    plan: DraftPlan, target: Paging, drafter: DrafterSpec, span: int, slots: int
) -> Paging:
    """`span` is the most positions that one request keeps. They may start anywhere in a page."""
    like_target = pages_for(target.pages * target.page_size, plan.page_size)
    per_request = min(pages_for(span, plan.page_size) + 1, like_target)
    pages = {
        "paired": target.pages,
        "unpaired": min(like_target, slots * per_request),
        "dense": slots * per_request,
    }
    return Paging(plan.page_size, pages[plan.layout], drafter.window, drafter.lookback)


def _token_bytes(arch: Architecture, dtype: str) -> int:
    itemsize: int = getattr(torch, dtype).itemsize
    return len(arch.layers) * 2 * arch.num_kv_heads * arch.head_dim * itemsize


def _capacity(limits: Limits) -> int:
    return limits.target.pages * limits.target.page_size
