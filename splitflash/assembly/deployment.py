"""Resolves the settings into each role's exact spec, or refuses them. No weights are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import get_args

from splitflash.assembly.draft_layout import DraftLayout, DraftRequirements, choose_draft_layout
from splitflash.assembly.fast_paths import choose_fast_paths
from splitflash.assembly.lookups import max_lookup_tokens
from splitflash.assembly.models import Models
from splitflash.assembly.pool_sizes import PagesByWindow, PoolSizer, pages_while_decoding
from splitflash.assembly.pools import PoolPlanner
from splitflash.assembly.tiers import notes_on_tiers, resolve_tiers
from splitflash.config.schema import CheckpointFormat, Config, DraftTransfer, RoleName
from splitflash.drafters.base import DrafterSpec
from splitflash.engine.cache.memory import cache_bytes
from splitflash.engine.cache.spec import CacheSpec, pages_for
from splitflash.engine.spec import EngineSpec, FastPaths, SchedulerLimits
from splitflash.errors import OutOfGpuMemoryError, SetupError
from splitflash.kernels.quantized import WeightFormat
from splitflash.models.quantization.parse import read_quantization_config
from splitflash.models.spec import ModelSpec

VerifiedPageSizes = Mapping[RoleName, Mapping[str, frozenset[int]]]
"""For each role, the page sizes at which its `target` and its `draft` attention are right."""

_DEFAULT_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class Deployment:
    engines: dict[RoleName, EngineSpec]
    draft_transfer: DraftTransfer
    notes: list[str]  # choices that the operator should hear of
    fast_paths: list[str]  # a line for the log for each role

    @property
    def max_length(self) -> int:
        """A prompt and its answer together may have so many tokens."""
        decode = self.engines["decode"]
        # The last token of an answer needs no KV.
        return min(decode.limits.max_model_len, _max_context_tokens(decode) + 1)

    @property
    def max_prompt(self) -> int:
        """A prompt may have so many tokens. It has to fit the cache of every role."""
        return min(self.max_length - 1, *map(_max_context_tokens, self.engines.values()))


def page_size_candidates(config: Config) -> frozenset[int]:
    """Return the page sizes that workers check their attention kernels at."""
    sizes = {16, 32, 64, 128, 256}
    for role in map(config.role, config.roles):
        sizes.add(role.kv_cache.page_size)
        if role.speculative.page_size:
            sizes.add(role.speculative.page_size)
    return frozenset(sizes)


def resolve_dtype(config: Config, models: Models) -> str:
    return models.target.dtype if config.dtype == "auto" else config.dtype


def resolve_quantization(config: Config, models: Models) -> WeightFormat | None:
    """Return the format to which the target is rounded as it loads, if any."""
    if config.quantization is None:
        return None
    checkpoint = models.target.checkpoint
    is_quantized = read_quantization_config(checkpoint) is not None
    if config.quantization in get_args(CheckpointFormat):
        if is_quantized:
            return None
        raise SetupError(
            f"quantization={config.quantization} is a checkpoint's own format, but "
            f"{checkpoint.name} is not quantized. Use int8 or int4 to quantize it as it loads."
        )
    if is_quantized:
        raise SetupError(
            f"quantization={config.quantization} is for a plain checkpoint, but {checkpoint.name} "
            "is quantized already. Leave the setting out."
        )
    return WeightFormat[config.quantization.upper()]


def resolve(
    config: Config,
    models: Models,
    device: str | None = None,
    verified: VerifiedPageSizes | None = None,
    available_bytes: Mapping[RoleName, int] | None = None,
) -> Deployment:
    """Resolve the settings, as far as the facts about the machine are known.

    A fact that is not yet known stands in the way of nothing, so a first call without any gives
    most refusals early. `available_bytes` is what each role's GPUs have left for its pools.
    """
    if config.device != "auto":
        device = config.device
    elif device is None:
        device = "cuda" if config.kernels.require else "cpu"
    if verified is None:
        all_sizes = dict.fromkeys(("target", "draft"), page_size_candidates(config))
        verified = dict.fromkeys(config.roles, all_sizes)
    if config.decode.replicas == 0:
        raise SetupError("decode.replicas is 0, but every topology needs a decode worker")
    _check_page_sizes(config, verified)

    layout = _choose_layout(config, models, verified)
    drafters = {}
    if layout:
        # Prefill has no use for draft KV that stays where it is.
        drafters = {
            role: drafter
            for role, drafter in models.drafters.items()
            if role == "decode" or layout.transfer != "off"
        }

    engines = {}
    log_lines = []
    for role in config.roles:
        drafter = drafters.get(role)
        fast_paths, line = choose_fast_paths(config, role, device, drafter is not None)
        log_lines.append(line)
        engines[role] = _resolve_engine(
            config,
            role,
            models,
            drafter=drafter,
            layout=layout if drafter else None,
            device=device,
            fast_paths=fast_paths,
            available_bytes=available_bytes[role] if available_bytes else None,
        )

    notes = _notes_on_layout(config, layout, drafters) if layout else _notes_on_no_drafter(config)
    notes += _notes_on_states(engines)
    notes += _notes_on_windows(config, engines)
    notes += notes_on_tiers(config, engines)
    deployment = Deployment(engines, layout.transfer if layout else "off", notes, log_lines)
    if deployment.max_length < engines["decode"].limits.max_model_len:
        notes.append(
            f"The KV cache holds requests of up to {deployment.max_length} tokens, fewer than "
            "max_model_len. Raise kv_cache.max_tokens for longer ones."
            + _advice_on_keeping_window_pool(config, engines["decode"].cache)
        )
    return deployment


def _choose_layout(
    config: Config, models: Models, verified: VerifiedPageSizes
) -> DraftLayout | None:
    if "decode" not in models.drafters:
        return None
    requirements = {
        role: DraftRequirements(
            settings=config.role(role).speculative,
            window=drafter.window,
            target_page_size=config.role(role).kv_cache.page_size,
            verified_page_sizes=verified[role]["draft"],
        )
        for role, drafter in models.drafters.items()
        if role in config.roles
    }
    transfer = config.transfer.draft_kv if "prefill" in config.roles else None
    return choose_draft_layout(requirements, transfer)


def _resolve_engine(
    config: Config,
    role: RoleName,
    models: Models,
    *,
    drafter: DrafterSpec | None,
    layout: DraftLayout | None,
    device: str,
    fast_paths: FastPaths,
    available_bytes: int | None,
) -> EngineSpec:
    settings = config.role(role)
    page_size = settings.kv_cache.page_size
    dtype = resolve_dtype(config, models)
    quantization = resolve_quantization(config, models)
    tiers = resolve_tiers(settings.kv_cache, drafter, layout)
    _check_sharding(role, settings.tensor_parallel, models.target, drafter)
    limits = _resolve_limits(config, role, models.target, drafter, layout, device, fast_paths)
    planner = PoolPlanner(
        model=models.target,
        drafter=drafter,
        draft_layout=layout,
        limits=limits,
        page_size=page_size,
        prefix_reuse=settings.kv_cache.prefix_reuse,
        has_handoff="prefill" in config.roles,
        dtype=dtype,
        max_states=settings.kv_cache.max_states,
        max_window_tokens=settings.kv_cache.max_window_tokens,
    )
    _check_window_tokens(role, planner.sizer, settings.kv_cache.max_tokens)

    def with_cache_of(sizes: PagesByWindow) -> EngineSpec:
        return EngineSpec(
            model=models.target,
            drafter=drafter,
            limits=limits,
            cache=planner.plan(sizes),
            dtype=dtype,
            device=device,
            quantization=quantization,
            adaptive=settings.speculative.adaptive,
            fast_paths=fast_paths,
            world_size=settings.tensor_parallel,
            tiers=tiers,
        )

    # The smallest cache holds a prompt of one token, and its lookahead.
    min_pages = pages_for(limits.num_lookahead_tokens + 1, page_size)
    max_tokens = settings.kv_cache.max_tokens
    if max_tokens is not None:
        sizes = planner.sizer.for_pages(max_tokens // page_size)
    elif available_bytes is not None:
        sizes = _largest_fitting(planner.sizer, min_pages, with_cache_of, role, available_bytes)
    else:
        sizes = planner.default_sizes()
    num_pages = max(sizes.values())
    if num_pages < min_pages:
        raise SetupError(
            f"{role}'s kv_cache.max_tokens={max_tokens or num_pages * page_size} holds no request. "
            f"Raise it to {min_pages * page_size} or more."
        )
    return with_cache_of(sizes)


def _resolve_limits(
    config: Config,
    role: RoleName,
    model: ModelSpec,
    drafter: DrafterSpec | None,
    layout: DraftLayout | None,
    device: str,
    fast_paths: FastPaths,
) -> SchedulerLimits:
    settings = config.role(role)
    scheduler = settings.scheduler
    max_model_len = config.max_model_len or model.max_positions
    if max_model_len > model.max_positions:
        raise SetupError(
            f"max_model_len is {max_model_len}, but {config.model} has {model.max_positions} "
            "positions"
        )

    max_draft_tokens = 0
    max_decode_tokens = 1 if role == "decode" else 0
    if drafter and role == "decode":
        max_draft_tokens = settings.speculative.num_speculative_tokens or drafter.num_draft_tokens
        max_decode_tokens = max(max_draft_tokens + 1, drafter.num_query_tokens(max_draft_tokens))
    max_lookups = 0
    if role == "decode":
        max_lookups = max_lookup_tokens(settings.speculative, has_drafter=drafter is not None)
    if layout and layout.name == "dense":
        # A slot's ring of pages has room for the lookahead, and cannot grow past that.
        max_lookups = min(max_lookups, max_draft_tokens)
    overlap = device == "cuda" if scheduler.overlap == "auto" else scheduler.overlap
    max_batch_tokens = scheduler.max_batch_tokens or _DEFAULT_BATCH_TOKENS[device]
    return SchedulerLimits(
        max_batch_tokens=max_batch_tokens,
        prefill_chunk=scheduler.prefill_chunk or max_batch_tokens,
        max_running=scheduler.max_running,
        max_model_len=max_model_len,
        max_draft_tokens=max_draft_tokens,
        max_decode_tokens=max_decode_tokens,
        max_lookup_tokens=max_lookups,
        steps_in_flight=2 if overlap else 1,
        pad_batches=fast_paths.graphs or scheduler.pad_batches is True,
        max_padded_tokens=config.kernels.max_graph_tokens if fast_paths.graphs else 0,
    )


def _largest_fitting(
    sizer: PoolSizer,
    min_pages: int,
    with_cache_of: Callable[[PagesByWindow], EngineSpec],
    role: RoleName,
    available_bytes: int,
) -> PagesByWindow:
    """Return the largest sizes at which all pools together fit the GPU."""
    sizes = sizer.largest_fitting(
        range(min_pages, (1 << 31) // sizer.page_size),
        fits=lambda sizes: cache_bytes(with_cache_of(sizes)) <= available_bytes,
    )
    if sizes is not None:
        return sizes

    what = "a KV cache"
    too_high = "scheduler.max_batch_tokens or scheduler.max_running"
    if state_pool := with_cache_of(sizer.balanced(min_pages)).cache.state_pool:
        what += f" and {state_pool.num_pages} recurrent states"
        too_high = f"kv_cache.max_states, {too_high}"
    raise OutOfGpuMemoryError(
        f"the weights and the largest step leave {role} no GPU memory for {what}. Lower "
        f"{too_high}, or raise kv_cache.gpu_memory_fraction or {role}.tensor_parallel."
    )


def _max_context_tokens(spec: EngineSpec) -> int:
    return spec.cache.max_request_tokens - spec.limits.num_lookahead_tokens


def _check_window_tokens(role: RoleName, sizer: PoolSizer, max_tokens: int | None) -> None:
    num_tokens = sizer.max_window_tokens
    if num_tokens is None or not sizer.has_split:
        return
    if max_tokens and num_tokens >= max_tokens:
        return  # the window pool then holds any request that the full pool does
    if num_tokens < sizer.min_window_tokens:
        raise SetupError(
            f"{role}'s kv_cache.max_window_tokens={num_tokens} is too small for one long prompt. "
            f"Raise it to {sizer.min_window_tokens} or more, or lower scheduler.prefill_chunk."
        )


def _check_sharding(
    role: RoleName, world_size: int, model: ModelSpec, drafter: DrafterSpec | None
) -> None:
    sharded: list[ModelSpec | DrafterSpec] = [model, drafter] if drafter else [model]
    for spec in sharded:
        indivisible = spec.architecture.find_indivisible(world_size)
        if indivisible is None:
            continue
        max_num_heads = max(each.num_heads for each in model.architecture.attention_specs.values())
        usable_sizes = [
            size
            for size in range(1, max_num_heads + 1)
            if not any(each.architecture.find_indivisible(size) for each in sharded)
        ]
        other_way = ", or --draft none" if spec is drafter else ""
        raise SetupError(
            f"{role}.tensor_parallel={world_size} does not divide the {indivisible} of "
            f"{spec.checkpoint.name}. Use one of {usable_sizes}{other_way}."
        )


def _check_page_sizes(config: Config, verified: VerifiedPageSizes) -> None:
    sizes = {role: config.role(role).kv_cache.page_size for role in config.roles}
    if len(set(sizes.values())) > 1:
        raise SetupError(
            f"prefill and decode disagree on kv_cache.page_size ({sizes['prefill']} against "
            f"{sizes['decode']}), and pages travel whole. Set it once, for both."
        )
    for role, size in sizes.items():
        usable = verified[role]["target"]
        if size not in usable:
            way_out = f"one of {sorted(usable)}" if usable else "kernels.backend=reference"
            raise SetupError(
                f"{role}'s kernels are not verified for kv_cache.page_size={size} on this device. "
                f"Use {way_out}."
            )


def _notes_on_states(engines: dict[RoleName, EngineSpec]) -> list[str]:
    notes = []
    for role, spec in engines.items():
        pool = spec.cache.state_pool
        if pool and pool.num_pages < spec.limits.max_running:
            notes.append(
                f"A {role} worker runs at most {pool.num_pages} requests at once, fewer than "
                "scheduler.max_running, since each takes a recurrent state. Raise "
                "kv_cache.max_states for more."
            )
    return notes


def _advice_on_keeping_window_pool(config: Config, cache: CacheSpec) -> str:
    """A window pool grows with `max_tokens`, and may then take many times the memory."""
    num_tokens = min(pool.num_pages * pool.page_size for pool in cache.target_kv_pools)
    if num_tokens == cache.num_target_tokens or config.role("decode").kv_cache.max_window_tokens:
        return ""
    return f" Also set kv_cache.max_window_tokens={num_tokens}, or the window pool will grow too."


def _notes_on_windows(config: Config, engines: dict[RoleName, EngineSpec]) -> list[str]:
    notes = []
    for role, spec in engines.items():
        pools = spec.cache.target_kv_pools
        has_split = {pool.window is None for pool in pools} == {True, False}
        if config.role(role).kv_cache.max_window_tokens and not has_split:
            notes.append(
                f"kv_cache.max_window_tokens has no effect on {role}, which does not have both a "
                "full pool and a window pool."
            )
    # A prefill worker is bound by its steps, and needs few requests at once.
    decode = engines["decode"]
    for pool in decode.cache.target_kv_pools:
        if pool.window is None or pool.num_pages * pool.page_size == decode.cache.num_target_tokens:
            continue
        per_request = pages_while_decoding(pool.window, pool.page_size, decode.limits)
        num_requests = pool.num_pages // per_request
        if num_requests < decode.limits.max_running:
            notes.append(
                f"A decode worker has room for about {num_requests} requests that fill their "
                f"window of {pool.window} tokens, fewer than scheduler.max_running. Raise "
                f"kv_cache.max_window_tokens from {pool.num_pages * pool.page_size} for more. "
                "Unless kv_cache.max_tokens is set, that takes memory from the full pool."
            )
    return notes


def _notes_on_no_drafter(config: Config) -> list[str]:
    settings = config.role("decode").speculative
    changed = settings.model_dump(exclude_defaults=True)
    harmless = ["model", "method", "adaptive", "lookup", "verification"]
    if max_lookup_tokens(settings, has_drafter=False):
        harmless.append("num_speculative_tokens")
    idle_keys = [f"speculative.{key}" for key in changed if key not in harmless]
    if config.transfer.draft_kv in ("full", "window"):
        idle_keys.append("transfer.draft_kv")
    if not idle_keys:
        return []
    return [f"Decode has no drafter, so these have no effect: {', '.join(idle_keys)}."]


def _notes_on_layout(
    config: Config, layout: DraftLayout, drafters: dict[RoleName, DrafterSpec]
) -> list[str]:
    notes = []
    if layout.reason:
        notes.append(
            f"Draft KV is in an unpaired pool, with pages of {layout.page_size}: {layout.reason}."
        )
    if "prefill" in config.roles and layout.transfer == "off":
        notes.append("The prompt's draft KV does not travel, which lowers acceptance.")
    prompt_role = config.roles[0]  # prefill, if there is one
    sees_whole_context = prompt_role in drafters and drafters[prompt_role].window is None
    wants_reuse = config.role(prompt_role).kv_cache.prefix_reuse
    if layout.name != "paired" and sees_whole_context and wants_reuse:
        notes.append(
            f"No prefix can be reused: draft KV in the {layout.name} layout is not cached, and "
            "this drafter sees its whole context. Set speculative.window, or use the paired layout."
        )
    return notes
