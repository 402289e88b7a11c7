"""A drafter's config.json, in its authors' format or in that of `speculators`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import (
    describe_architecture,
    describe_model,
    layer_windows,
    parse_config,
    unsupported,
)
from splitflash.models.spec import Architecture, AttentionSpec, ModelSpec

_SECTIONS = ("transformer_layer_config", "dflash_config", "eagle_config")
# They change the maths in ways that no family here follows.
_UNSUPPORTED_KEYS = (
    "attention_sink_bias",
    "attention_value_scale",
    "use_swa",
    "backbone_rotary_base",
    "hc_mult",
    "quantization_config",
)


class MisfitError(SetupError):
    """The drafter is sound, but was made for another model."""


class DrafterConfig:
    """One space of keys, whichever section holds them. Refusals name the key."""

    def __init__(self, checkpoint: Checkpoint, target: ModelSpec) -> None:
        raw = checkpoint.json("config.json")
        self.checkpoint, self.target = checkpoint, target
        self.depth = len(target.architecture.layers)
        self.speculators = "speculators_model_type" in raw
        self._keys: dict[str, Any] = dict(raw)
        for section in _SECTIONS:
            self._keys |= raw.get(section) or {}
        self.eagle_config: dict[str, Any] = raw.get("eagle_config") or {}
        self._layer = self.need("transformer_layer_config") if self.speculators else raw
        self._name = (raw.get("architectures") or [raw.get("model_type")])[0]

    @property
    def kind(self) -> str:
        """The name by which the checkpoint gives its family."""
        if self.speculators:
            return str(self.need("speculators_model_type"))
        # The first EAGLE-3 checkpoints call themselves plain Llamas.
        disguised = self._name == "LlamaForCausalLM" and self.get("draft_vocab_size")
        return "eagle3" if disguised else str(self._name)

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._keys.get(key) is None else self._keys[key]

    def need(self, key: str) -> Any:
        if self.get(key) in (None, []):
            raise SetupError(f"the drafter {self.checkpoint.name} lacks {key} in its config.json")
        return self._keys[key]

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.need(key) if default is None else self.get(key, default)
        if not isinstance(value, int) or value < least:
            raise self.refusal(key)
        return value

    def refusal(self, key: str) -> SetupError:
        return unsupported(self.checkpoint, key, self._keys.get(key))

    def misfit(self, problem: str) -> MisfitError:
        return MisfitError(
            f"the drafter {self.checkpoint.name} was made for another model than "
            f"{self.target.checkpoint.name}: {problem}. Use that model's drafter, or --draft none."
        )

    def architecture(self, family: str | None = None) -> Architecture:
        """Causal layers, of the target's width. `family` overrules the config's `model_type`."""
        for key in filter(self.get, _UNSUPPORTED_KEYS):
            raise self.refusal(key)
        family = family or self._layer.get("model_type", "qwen3")
        if family not in ("llama", "qwen3"):
            raise unsupported(self.checkpoint, "model_type", family)
        config = parse_config(family, self._layer)
        windows = layer_windows(config)
        if family == "llama" and not self.get("layer_types") and self.get("use_sliding_window"):
            windows = [self.count("sliding_window")] * len(windows)
        layers = tuple(AttentionSpec(window=window) for window in windows)
        ours = describe_architecture(self.checkpoint, config, layers)
        theirs = self.target.architecture
        for key, own, model in (
            ("hidden_size", ours.hidden_size, theirs.hidden_size),
            ("target_hidden_size", self.get("target_hidden_size"), theirs.hidden_size),
            ("vocab_size", ours.vocab_size, theirs.vocab_size),
            ("num_target_layers", self.get("num_target_layers"), self.depth),
        ):
            if own and own != model:
                raise self.misfit(f"its {key} is {own}, the model's {model}")
        return ours

    def block_architecture(self, *, windows_look_ahead: bool) -> Architecture:
        """Qwen3's layers, in which a block's rows see each other. Sliding ones may be causal.

        `windows_look_ahead` is the family's default in the `speculators` format.
        """
        arch = self.architecture(None if self.speculators else "qwen3")
        sliding = [kind == "sliding_attention" for kind in self.get("layer_types", [])]
        sliding = sliding or [layer.window is not None for layer in arch.layers]
        if self.speculators and self.get("sliding_window_non_causal", windows_look_ahead):
            sliding = [False] * len(sliding)
        layers = tuple(
            replace(layer, causal=bool(self.get("is_causal", slides)))
            for layer, slides in zip(arch.layers, sliding, strict=True)
        )
        return replace(arch, layers=layers, qk_norm=True)

    def whole_model(self) -> ModelSpec:
        return describe_model(self.checkpoint)

    def taps(
        self, key: str, first_id: int, default: Iterable[int] | None = None
    ) -> tuple[int, ...]:
        """As `Transformer` counts them. Under `key`, layer 0's output has the id `first_id`."""
        ids = list(self.need(key) if default is None else self.get(key, default))
        taps = tuple(id - first_id for id in ids)
        if not all(isinstance(tap, int) and -first_id <= tap < self.depth for tap in taps):
            raise self.misfit(f"its {key} are {ids}, of {self.depth} layers")
        if not taps:
            raise self.refusal(key)
        # transformers gives the last layer's output after the final norm, and vLLM before it.
        return taps if first_id else tuple(tap + (tap == self.depth - 1) for tap in taps)

    def token(self, key: str) -> int:
        if not 0 <= (token := self.need(key)) < self.target.architecture.vocab_size:
            raise self.misfit(f"its {key} {token} is outside the vocabulary")
        return int(token)

    def head_size(self) -> int:
        whole = self.target.architecture.vocab_size
        if (size := self.count("draft_vocab_size", whole)) > whole:
            raise self.misfit(f"its draft_vocab_size is {size}, of {whole} tokens")
        return size

    def shortlist(self) -> int:
        """The ids below this cover nearly all of the model's text. 0 if that is not known."""
        return self.count("shortlist_size", 0, least=0)

    def drafts(self, default: int) -> int:
        """K, if the checkpoint recommends one."""
        settings = self.get("speculators_config", {})
        for method in settings.get("proposal_methods", []):
            if method.get("proposal_type") == settings.get("default_proposal_method"):
                return max(1, int(method.get("speculative_tokens", default)))
        return default
