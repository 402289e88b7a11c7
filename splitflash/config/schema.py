"""Every setting, with its type and default. docs/configuration.md says what each one does."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _disabled_as(word: str) -> BeforeValidator:
    """Take `off` and `none` alike, quoted or not: YAML reads a bare `off` as false."""

    def normalize(value: Any) -> Any:
        spelled = isinstance(value, str) and value.lower() in ("off", "none")
        return word if value is False or spelled else value

    return BeforeValidator(normalize)


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _port_range(value: Any) -> Any:
    if value is None:
        return None
    ends = value if isinstance(value, list | tuple) else str(value).split("-")
    ports = [int(end) for end in ends if str(end).strip().isdecimal()]
    if len(ends) != 2 or len(ports) != 2 or not 0 < ports[0] <= ports[1] < 65536:
        raise ValueError("should be a range of ports, such as 20000-20100")
    return tuple(ports)


Number = BeforeValidator(_not_a_switch)
Count = Annotated[int, Number, Field(ge=1)]
Seconds = Annotated[float, Number, Field(gt=0, allow_inf_nan=False)]
PageSize = Annotated[int, Number, Field(ge=16, le=256)]
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Switch = Literal["auto"] | bool

RoleName = Literal["prefill", "decode"]
Layout = Literal["paired", "unpaired", "dense"]
Policy = Literal["kv_aware", "round_robin", "least_loaded"]
ToolFormat = Literal["hermes", "llama3"]
DraftTransfer = Literal["full", "window", "off"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def overridden_by(self, other: Self) -> Self:
        return self.model_copy(update=other.model_dump(exclude_unset=True))


class Speculative(Section):
    model: Annotated[Name | None, _disabled_as("none")] = None
    method: Name | None = None
    num_speculative_tokens: Count | None = None
    adaptive: bool = True
    verification: Literal["auto", "rejection", "coupled"] = "auto"
    kv_layout: Literal["auto", Layout] = "auto"
    page_size: PageSize | None = None
    window: Count | None = None


class KVCache(Section):
    page_size: PageSize = 32
    max_tokens: Count | None = None
    gpu_memory_fraction: Annotated[float, Number, Field(gt=0, le=1)] = 0.9
    prefix_reuse: bool = True


class Scheduler(Section):
    max_batch_tokens: Count | None = None
    prefill_chunk: Count | None = None
    max_running: Count = 64
    overlap: Switch = "auto"
    pad_batches: Switch = "auto"


class Transfer(Section):
    draft_kv: Annotated[Literal["auto", DraftTransfer], _disabled_as("off")] = "auto"
    timeout_s: Seconds = 30


class Kernels(Section):
    backend: Literal["auto", "reference", "cpu", "triton"] = "auto"
    graphs: bool = True
    side_store: bool = True
    folded_commit: bool = True
    require: bool = False


class Router(Section):
    max_queue: Count = 1024
    policy: Policy = "kv_aware"
    local_prefill_below: Annotated[int, Number, Field(ge=0)] = 0
    tool_format: Literal["auto", ToolFormat] = "auto"
    log_prompts: bool = False


class Cluster(Section):
    ray_address: Name | None = None
    port_range: Annotated[tuple[int, int] | None, BeforeValidator(_port_range)] = None
    placement_timeout_s: Seconds = 30
    start_timeout_s: Seconds = 900
    stall_timeout_s: Annotated[Seconds, Field(ge=2)] = 30  # workers report once a second
    failover_timeout_s: Seconds = 300
    drain_timeout_s: Seconds = 30


class Role(Section):
    replicas: Annotated[int, Number, Field(ge=0)] = 1
    tensor_parallel: Count = 1
    threads: Count | None = None
    resources: dict[Name, Annotated[float, Number, Field(gt=0, allow_inf_nan=False)]] = {}
    speculative: Speculative = Speculative()
    kv_cache: KVCache = KVCache()
    scheduler: Scheduler = Scheduler()


class Config(Section):
    model: Name = DEFAULT_MODEL
    revision: Name | None = None
    served_model_name: Name | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    max_model_len: Annotated[int, Number, Field(ge=2)] | None = None
    host: Name = "127.0.0.1"
    port: Annotated[int, Number, Field(ge=0, le=65535)] = 8000
    api_key: Annotated[Name | None, Field(repr=False)] = None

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
        return ("prefill", "decode") if self.prefill.replicas else ("decode",)

    def role(self, name: RoleName) -> Role:
        """A role's settings: the shared ones, under its own."""
        own = self.prefill if name == "prefill" else self.decode
        merged = {
            "speculative": self.speculative.overridden_by(own.speculative),
            "kv_cache": self.kv_cache.overridden_by(own.kv_cache),
            "scheduler": self.scheduler.overridden_by(own.scheduler),
        }
        return own.model_copy(update=merged)
