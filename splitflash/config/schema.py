"""Declares every setting, with its type and default. docs/configuration.md says what each does."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from splitflash.config.origins import parse_origins

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Settings = dict[str, Any]
"""Values by dotted path, such as {"kv_cache.page_size": 16}."""

_MULTIPLIERS = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _disabled_as(canonical: str | None) -> BeforeValidator:
    """Return a validator that turns `off` and `none`, in any case, into `canonical`."""

    def normalize(value: Any) -> Any:
        if value is False:  # YAML reads an unquoted `off` as false
            return canonical
        if isinstance(value, str) and value.lower() in ("off", "none"):
            return canonical
        return value

    return BeforeValidator(normalize)


def _reject_bool(value: Any) -> Any:
    """Refuse true and false, which pydantic would take for the numbers 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _expand_multiplier(value: Any) -> Any:
    """Read a number as vLLM does: 32k is 32,000, and 32K is 32,768."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return int(Decimal(match[1]) * _MULTIPLIERS[match[2]])
    return value


def _auto_as_none(value: Any) -> Any:
    """Take vLLM's `auto` and -1, which ask for the longest length that fits, as our default."""
    return None if str(value).lower() in ("auto", "-1") else value


def _only_item(value: Any) -> Any:
    """Take a list of one value for that value. vLLM's config files list names and keys."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _dtype_name(value: Any) -> str:
    """Return our name for one of vLLM's, or for a torch dtype."""
    name = str(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _quantization_name(value: Any) -> str | None:
    """Return the name in lower case, or None. An error that listed them all would mislead."""
    name = str(value).lower()
    if name == "none":
        return None
    if name not in get_args(Quantization) + get_args(CheckpointFormat):
        raise ValueError(
            "should be int8 or int4. Leave it out for a checkpoint that is quantized already, "
            "which is recognized by its config"
        )
    return name


def _parse_port_range(value: Any) -> tuple[int, int] | None:
    """Turn "20000-20100" or [20000, 20100] into the first and the last port."""
    if value is None:
        return None
    parts = value if isinstance(value, list | tuple) else str(value).split("-")
    if len(parts) == 2 and all(str(part).strip().isdecimal() for part in parts):
        first, last = map(int, parts)
        if 0 < first <= last < 65536:
            return first, last
    raise ValueError("should be a range of ports, such as 20000-20100")


NotBool = BeforeValidator(_reject_bool)
Count = Annotated[int, NotBool, Field(ge=1)]
TokenCount = Annotated[Count, BeforeValidator(_expand_multiplier)]
Number = Annotated[float, NotBool, Field(allow_inf_nan=False)]
Seconds = Annotated[float, NotBool, Field(gt=0, allow_inf_nan=False)]
PageSize = Annotated[int, NotBool, Field(ge=16, le=256)]
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
AutoOrBool = Literal["auto"] | bool

RoleName = Literal["prefill", "decode"]
Quantization = Literal["int8", "int4"]
# With these, vLLM's --quantization only repeats what a checkpoint's config says.
CheckpointFormat = Literal[
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "gpt_oss_mxfp4",
    "gptq",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "moe_wna16",
    "mxfp4",
]
DType = Literal["auto", "bfloat16", "float16", "float32"]
Layout = Literal["paired", "unpaired", "dense"]
Policy = Literal["kv_aware", "round_robin", "least_loaded"]
ToolFormat = Literal[
    "hermes", "llama3", "qwen3_coder", "glm", "mistral", "muse", "gemma4", "harmony", "minimax"
]
DraftTransfer = Literal["full", "window", "off"]


class Section(BaseModel):
    """A section is an immutable group of settings, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def overridden_by(self, other: Self) -> Self:
        """Return a copy that takes from `other` each value that was set there explicitly."""
        return self.model_copy(update=other.model_dump(exclude_unset=True))


class DefaultSampling(Section):
    """Gives the sampling options of a request that sets none. They have a request's limits."""

    from_checkpoint: bool = True
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Annotated[int, NotBool] | None = None
    min_p: Number | None = None
    repetition_penalty: Number | None = None
    max_new_tokens: TokenCount | None = None


class Speculative(Section):
    """Chooses the drafter, how its drafts are verified, and how its KV is laid out."""

    model: Annotated[Name | None, _disabled_as("none")] = None
    revision: Name | None = None
    method: Name | None = None
    num_speculative_tokens: Count | None = None
    adaptive: bool = True
    lookup: AutoOrBool = "auto"
    verification: Literal["auto", "rejection", "coupled"] = "auto"
    kv_layout: Literal["auto", Layout] = "auto"
    page_size: PageSize | None = None
    window: Count | None = None


class KVCache(Section):
    """Sizes a worker's KV cache and its pages, and says where prefixes are kept for reuse."""

    page_size: PageSize = 32
    max_tokens: TokenCount | None = None
    max_window_tokens: TokenCount | None = None
    # A prefix hit needs a state for the request, beside the snapshot that it is copied from.
    max_states: Annotated[Count, Field(ge=2)] | None = None
    gpu_memory_fraction: Annotated[float, NotBool, Field(gt=0, le=1)] = 0.9
    prefix_reuse: bool = True
    host_gib: Annotated[float, NotBool, Field(ge=0, allow_inf_nan=False)] = 0
    disk_path: Annotated[Name | None, _disabled_as(None)] = None
    disk_gib: Annotated[float, NotBool, Field(gt=0, allow_inf_nan=False)] = 16


class Scheduler(Section):
    """Limits what a worker runs in one step, and how many requests it admits."""

    max_batch_tokens: TokenCount | None = None
    prefill_chunk: TokenCount | None = None
    max_running: Count = 64
    overlap: AutoOrBool = "auto"
    pad_batches: AutoOrBool = "auto"


class Transfer(Section):
    """Controls the hand-off of KV from a prefill worker to a decode worker."""

    draft_kv: Annotated[Literal["auto", DraftTransfer], _disabled_as("off")] = "auto"
    timeout_s: Seconds = 30


class Kernels(Section):
    """Chooses the kernels' back end, and switches a GPU's fast paths."""

    backend: Literal["auto", "reference", "cpu", "triton"] = "auto"
    graphs: bool = True
    max_graph_tokens: Annotated[int, NotBool, Field(ge=0, le=2048)] = 512
    side_store: bool = True
    folded_commit: bool = True
    fp8_activations: bool = True
    int8_activations: bool = True
    require: bool = False


class Router(Section):
    """Controls how the router queues, routes, parses and logs requests."""

    max_queue: Count = 1024
    client_timeout_s: Seconds = 30
    policy: Policy = "kv_aware"
    local_prefill_below: Annotated[int, NotBool, Field(ge=0)] = 0
    tool_format: Literal["auto", ToolFormat] = "auto"
    log_prompts: bool = False


class Cluster(Section):
    """Names the Ray cluster, and bounds every wait for a worker."""

    ray_address: Name | None = None
    port_range: Annotated[tuple[int, int] | None, BeforeValidator(_parse_port_range)] = None
    placement_timeout_s: Seconds = 30
    start_timeout_s: Seconds = 900
    stall_timeout_s: Annotated[Seconds, Field(ge=2)] = 30  # heartbeats are 1 s apart
    failover_timeout_s: Seconds = 300
    drain_timeout_s: Seconds = 30


class Role(Section):
    """Describes the workers of one role. Its three sections override the shared ones."""

    replicas: Annotated[int, NotBool, Field(ge=0)] = 1
    tensor_parallel: Count = 1
    threads: Count | None = None
    resources: dict[Name, Annotated[float, NotBool, Field(gt=0, allow_inf_nan=False)]] = {}
    speculative: Speculative = Speculative()
    kv_cache: KVCache = KVCache()
    scheduler: Scheduler = Scheduler()


class Config(Section):
    """Holds all settings. Use `role` to get those that apply to one role."""

    model: Name = DEFAULT_MODEL
    revision: Name | None = None
    served_model_name: Annotated[Name | None, BeforeValidator(_only_item)] = None
    dtype: Annotated[DType, BeforeValidator(_dtype_name)] = "auto"
    quantization: Annotated[
        Quantization | CheckpointFormat | None, BeforeValidator(_quantization_name)
    ] = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    max_model_len: Annotated[
        Annotated[TokenCount, Field(ge=2)] | None, BeforeValidator(_auto_as_none)
    ] = None
    host: Name = "127.0.0.1"
    port: Annotated[int, NotBool, Field(ge=0, le=65535)] = 8000
    api_key: Annotated[Name | None, BeforeValidator(_only_item), Field(repr=False)] = None
    admin_key: Annotated[Name | None, _disabled_as(None), Field(repr=False)] = None
    allowed_origins: Annotated[list[str], BeforeValidator(parse_origins)] = []
    chat_template: Name | None = None
    chat_template_kwargs: dict[str, Any] = {}

    default_sampling: DefaultSampling = DefaultSampling()
    speculative: Speculative = Speculative()
    kv_cache: KVCache = KVCache()
    scheduler: Scheduler = Scheduler()
    transfer: Transfer = Transfer()
    kernels: Kernels = Kernels()
    router: Router = Router()
    cluster: Cluster = Cluster()
    prefill: Role = Role()
    decode: Role = Role()

    @property
    def roles(self) -> tuple[RoleName, ...]:
        """Return the roles that have workers. An aggregated server has only decode workers."""
        return ("prefill", "decode") if self.prefill.replicas else ("decode",)

    def role(self, name: RoleName) -> Role:
        """Return a role's settings, with the shared value wherever the role sets none."""
        role = self.prefill if name == "prefill" else self.decode
        merged_sections = {
            "speculative": self.speculative.overridden_by(role.speculative),
            "kv_cache": self.kv_cache.overridden_by(role.kv_cache),
            "scheduler": self.scheduler.overridden_by(role.scheduler),
        }
        return role.model_copy(update=merged_sections)
