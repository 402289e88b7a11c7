"""This module is the table of what each of vLLM's flags becomes here. docs/from-vllm.md shows it.

A flag sets our settings, or has no effect and changes no answer, or is refused with the reason.
The table serves the command line, a config file in vLLM's keys, and the keywords of `LLM`.
Flags that have the name of a setting, such as `--dtype` and `--port`, need no row.

Each flag is written as in a usage line: alone if it is a switch, with `X` if it takes a value, and
with `X...` if it takes several.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from splitflash.config.schema import Settings, ToolFormat
from splitflash.config.speculative_config import parse_speculative_config


@dataclass(frozen=True)
class Sets:
    """The flag's value gives these settings. `to_settings` may raise `ValueError`."""

    flags: list[str]
    to_settings: Callable[[Any], Settings]


@dataclass(frozen=True)
class NoEffect:
    """The flags are accepted with any value, and the log gives the reason."""

    flags: list[str]
    reason: str


@dataclass(frozen=True)
class Refused:
    """The flags stop the start, unless their value asks only for what we do anyway."""

    flags: list[str]
    reason: str
    unless: tuple[str, ...] = ("false",)  # in lower case, and "false" is a switch's `--no-` form


Rule = Sets | NoEffect | Refused

_TOOL_FORMAT_OF_PARSER = {
    "hermes": "hermes",
    "qwen3_json": "hermes",
    "llama3_json": "llama3",
    "llama4_json": "llama3",
    "qwen3_coder": "qwen3_coder",
    "qwen3_xml": "qwen3_coder",
    "glm45": "glm",
    "glm47": "glm",
    "mistral": "mistral",
    "muse": "muse",
    "muse_glimmer": "muse",
    "musespark": "muse",
    "gemma4": "gemma4",
    "openai": "harmony",
    "minimax_m2": "minimax",
    "hf": "auto",
}
_REASONING_PARSERS = (
    "qwen3",
    "deepseek_r1",  # Qwen3's model cards name this one.
    "glm45",
    "glm47",
    "mistral",
    "muse",
    "muse_glimmer",
    "musespark",
    "gemma4",
    "openai_gptoss",
    "minimax_m2",
    "minimax_m2_append_think",
    "hf",
)


def _copy_to(*paths: str) -> Callable[[Any], Settings]:
    return lambda value: dict.fromkeys(paths, value)


def _json_object_to(path: str) -> Callable[[Any], Settings]:
    def to_settings(value: Any) -> Settings:
        try:
            fields = json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            raise ValueError(f"not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ValueError("should be a JSON object")
        return {path: fields}

    return to_settings


def _tool_format(parser: Any) -> Settings:
    tool_format = _TOOL_FORMAT_OF_PARSER.get(str(parser), parser)
    if tool_format not in ("auto", *get_args(ToolFormat)):
        raise ValueError(
            f"no family that is served here writes {parser}'s format. Remove the flag, and the "
            f"chat template decides, or give one of {', '.join(_TOOL_FORMAT_OF_PARSER)}."
        )
    return {"router.tool_format": tool_format}


def _generation_config(source: Any) -> Settings:
    if source not in ("auto", "vllm"):
        raise ValueError("should be auto or vllm. For a folder, use --override-generation-config.")
    return {"default_sampling.from_checkpoint": source == "auto"}


def _prefill_chunk(num_tokens: Any) -> Settings:
    return {"scheduler.prefill_chunk": None if str(num_tokens) == "0" else num_tokens}


def _speculative_config(value: Any) -> Settings:
    text = value if isinstance(value, str) else json.dumps(value, default=os.fspath)
    return parse_speculative_config(text)


SHORT_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-O": "--optimization-level",
}

RULES: list[Rule] = [
    # Workers, memory and scheduling
    Sets(
        ["--tensor-parallel-size X"], _copy_to("prefill.tensor_parallel", "decode.tensor_parallel")
    ),
    Sets(["--data-parallel-size X"], _copy_to("decode.replicas")),
    Sets(
        ["--gpu-memory-utilization X", "--device-memory-utilization X"],
        _copy_to("kv_cache.gpu_memory_fraction"),
    ),
    Sets(["--block-size X"], _copy_to("kv_cache.page_size")),
    Sets(["--enable-prefix-caching"], _copy_to("kv_cache.prefix_reuse")),
    Sets(["--kv-offloading-size X"], _copy_to("kv_cache.host_gib")),
    Sets(["--max-num-seqs X"], _copy_to("scheduler.max_running")),
    Sets(["--max-num-batched-tokens X"], _copy_to("scheduler.max_batch_tokens")),
    Sets(["--long-prefill-token-threshold X"], _prefill_chunk),
    Sets(["--async-scheduling"], _copy_to("scheduler.overlap")),
    Sets(["--enforce-eager"], lambda is_eager: {"kernels.graphs": not is_eager}),
    Sets(["--max-num-queued-reqs X"], _copy_to("router.max_queue")),
    Sets(["--shutdown-timeout X"], _copy_to("cluster.drain_timeout_s")),
    # Chat, sampling and speculation
    Sets(["--tool-call-parser X"], _tool_format),
    Sets(["--default-chat-template-kwargs X"], _json_object_to("chat_template_kwargs")),
    Sets(["--generation-config X"], _generation_config),
    Sets(["--override-generation-config X"], _json_object_to("default_sampling")),
    Sets(["--speculative-config X"], _speculative_config),
    Sets(["--spec-method X"], lambda method: _speculative_config({"method": method})),
    Sets(["--spec-model X"], _copy_to("speculative.model")),
    Sets(["--spec-tokens X"], _copy_to("speculative.num_speculative_tokens")),
    # Flags that change no answer here
    NoEffect(
        ["--trust-remote-code", "--code-revision X"], "No code from a checkpoint is ever run."
    ),
    NoEffect(
        ["--enable-expert-parallel", "--all2all-backend X", "--enable-eplb", "--eplb-config X"],
        "Each tensor-parallel rank always holds a fixed share of the experts, each whole.",
    ),
    NoEffect(
        ["--distributed-executor-backend X", "--api-server-count X"],
        "Workers are always Ray actors, behind one router.",
    ),
    NoEffect(
        ["--enable-chunked-prefill"],
        "Prefill is always chunked, by `scheduler.max_batch_tokens` and `scheduler.prefill_chunk`.",
    ),
    NoEffect(["--scheduling-policy X"], "Requests are served by `priority`, and then by arrival."),
    NoEffect(["--swap-space X"], "A preempted request is recomputed."),
    NoEffect(["--stream-interval X"], "Each step's tokens are sent at once."),
    NoEffect(
        [
            "--compilation-config X",
            "--optimization-level X",
            "--performance-mode X",
            "--cudagraph-capture-sizes X...",
            "--max-cudagraph-capture-size X",
            "--attention-backend X",
            "--attention-config X",
            "--moe-backend X",
            "--linear-backend X",
            "--gdn-prefill-backend X",
            "--kernel-config X",
            "--enable-flashinfer-autotune",
            "--disable-custom-all-reduce",
            "--disable-cascade-attn",
        ],
        "Kernels and CUDA graphs are chosen by the `kernels` settings.",
    ),
    NoEffect(
        [
            "--prefix-caching-hash-algo X",
            "--disable-hybrid-kv-cache-manager",
            "--mamba-cache-mode X",
            "--mamba-block-size X",
        ],
        "The cache has one design, which the `kv_cache` settings size.",
    ),
    NoEffect(["--guided-decoding-backend X"], "Grammars always run on llguidance."),
    NoEffect(
        [
            "--language-model-only",
            "--limit-mm-per-prompt X",
            "--mm-encoder-tp-mode X",
            "--mm-processor-kwargs X",
            "--mm-processor-cache-gb X",
            "--mm-processor-cache-type X",
            "--media-io-kwargs X",
            "--allowed-local-media-path X",
            "--disable-chunked-mm-input",
            "--skip-mm-profiling",
        ],
        "Only text is served, and vision and audio towers are not loaded.",
    ),
    NoEffect(
        ["--safetensors-load-strategy X", "--max-parallel-loading-workers X", "--use-tqdm-on-load"],
        "Each rank copies its own slices out of the files.",
    ),
    NoEffect(
        [
            "--enable-log-requests",
            "--disable-log-requests",
            "--disable-log-stats",
            "--max-log-len X",
            "--uvicorn-log-level X",
            "--disable-uvicorn-access-log",
        ],
        "The log has one level, and holds prompts only with `router.log_prompts`.",
    ),
    NoEffect(["--enable-prompt-tokens-details"], "Usage always counts the cached tokens."),
    # Flags that are accepted only where they ask for what we do
    Refused(
        ["--enable-auto-tool-choice"],
        "Tool calls are always parsed, unless a request has `tool_choice: none`.",
        unless=("true",),
    ),
    Refused(["--enable-reasoning"], "Reasoning is always parsed.", unless=("true",)),
    Refused(
        ["--reasoning-parser X"],
        "Reasoning is always parsed out of the content, in the format of the chat template.",
        unless=_REASONING_PARSERS,
    ),
    Refused(
        ["--kv-cache-dtype X"],
        "KV is never quantized, and has the model's `dtype`.",
        unless=("auto",),
    ),
    Refused(
        ["--mamba-cache-dtype X", "--mamba-ssm-cache-dtype X"],
        "The recurrent state is always float32.",
        unless=("auto", "float32"),
    ),
    Refused(
        ["--load-format X", "--config-format X", "--tokenizer-mode X"],
        "A checkpoint is read from its files in Hugging Face's format, "
        "`config.json` and `tokenizer.json` among them.",
        unless=("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"),
    ),
    Refused(
        [
            "--pipeline-parallel-size X",
            "--decode-context-parallel-size X",
            "--prefill-context-parallel-size X",
        ],
        "A model is split only by `--tensor-parallel-size`, within one host.",
        unless=("1",),
    ),
    Refused(
        ["--cpu-offload-gb X"],
        "Weights are never offloaded. For more memory, raise `--tensor-parallel-size`.",
        unless=("0",),
    ),
    Refused(
        ["--kv-offloading-backend X"],
        "The cache tiers are built in. For a disk, use `--set kv_cache.disk_path=FOLDER`.",
        unless=("native",),
    ),
    Refused(
        ["--runner X", "--task X", "--convert X"],
        "Only text generation is served.",
        unless=("auto", "generate", "none"),
    ),
    Refused(
        ["--model-impl X"], "Every model runs on splitflash's own layers.", unless=("auto", "vllm")
    ),
    Refused(
        ["--chat-template-content-format X"],
        "The template is given each message's text as a string.",
        unless=("auto", "string"),
    ),
    Refused(
        ["--max-logprobs X"], "A request may always ask for up to 20 logprobs.", unless=("20",)
    ),
    Refused(
        ["--logprobs-mode X"],
        "Logprobs are the model's own, before any sampling option.",
        unless=("raw_logprobs",),
    ),
    Refused(
        ["--allowed-methods X", "--allowed-headers X"],
        "An origin in `--allowed-origins` may use every route, with any header.",
        unless=('["*"]',),
    ),
    # Flags that we lack
    Refused(["--seed X"], "Give each request its own `seed`, in its body or its `SamplingParams`."),
    Refused(
        ["--tokenizer X", "--tokenizer-revision X", "--skip-tokenizer-init"],
        "The tokenizer is always the one in the model's checkpoint.",
    ),
    Refused(
        [
            "--hf-overrides X",
            "--hf-config-path X",
            "--rope-scaling X",
            "--rope-theta X",
            "--disable-sliding-window",
        ],
        "The checkpoint's config is followed. "
        "Edit `config.json` in a local copy, and serve that folder.",
    ),
    Refused(
        ["--download-dir X", "--hf-token X"], "Set `HF_HUB_CACHE` or `HF_TOKEN` in the environment."
    ),
    Refused(
        ["--kv-cache-memory-bytes X", "--num-gpu-blocks-override X"],
        "The cache is sized in tokens, with `--set kv_cache.max_tokens=N`.",
    ),
    Refused(
        ["--kv-transfer-config X"],
        "One command starts both roles and connects them, as with `--topology 2P3D`.",
    ),
    Refused(
        [
            "--nnodes X",
            "--node-rank X",
            "--master-addr X",
            "--master-port X",
            "--headless",
            "--data-parallel-size-local X",
            "--data-parallel-address X",
            "--data-parallel-rpc-port X",
            "--data-parallel-start-rank X",
        ],
        "One command serves from all hosts of a Ray cluster, with `--ray-address`.",
    ),
    Refused(
        ["--enable-lora", "--lora-modules X...", "--max-loras X", "--max-lora-rank X"],
        "LoRA adapters are not served. Merge the adapter into the checkpoint.",
    ),
    Refused(
        [
            "--ssl-keyfile X",
            "--ssl-certfile X",
            "--ssl-ca-certs X",
            "--root-path X",
            "--uds X",
            "--middleware X",
            "--allow-credentials",
        ],
        "The server speaks plain HTTP on a TCP port. Put a reverse proxy in front of it.",
    ),
    Refused(
        [
            "--tool-parser-plugin X",
            "--reasoning-parser-plugin X",
            "--logits-processors X...",
            "--tool-server X",
        ],
        "There are no plugins, and the server runs no tools.",
    ),
    Refused(
        ["--structured-outputs-config X"],
        "Grammars always run on llguidance, and have no server-wide options.",
    ),
    Refused(
        ["--enable-force-include-usage"],
        "A request asks for usage with `stream_options.include_usage`.",
    ),
    Refused(
        ["--enable-sleep-mode"], "Workers do not sleep. `splitflash scale` removes and adds them."
    ),
    Refused(
        ["--otlp-traces-endpoint X"], "No traces are exported. Prometheus can read `/metrics`."
    ),
]
