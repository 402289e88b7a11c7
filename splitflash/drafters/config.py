"""Reads a drafter's config.json, in whichever exporter's format it is."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from splitflash.drafters.block_format import BlockFormat
from splitflash.drafters.config_keys import FAMILY_KEYS, INERT_KEYS, UNSUPPORTED_KEYS
from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import architecture_name, describe_model
from splitflash.models.families.base import Family
from splitflash.models.families.llama import Llama
from splitflash.models.families.qwen3 import Qwen3
from splitflash.models.spec import Architecture, ModelSpec, NormSpec

log = logging.getLogger(__name__)

# These hold only a drafter's own keys. The rest of a config may be a copy of its target's.
_DRAFTER_SECTIONS = ("dflash_config", "eagle_config")
_SECTIONS = ("transformer_layer_config", *_DRAFTER_SECTIONS)
# A drafter's layers are those of one of these model families.
_LAYER_FAMILIES: dict[str, type[Family]] = {"llama": Llama, "qwen3": Qwen3}


class WrongTargetError(SetupError):
    """The drafter is valid, but it was made for another model."""


class DrafterConfig:
    """Looks up a key in whichever section holds it, and checks its value against the target.

    Every error that it raises names the key. The subclasses in `formats/` read the drafters that
    have other keys or other layers.
    """

    block_format: ClassVar[BlockFormat] = BlockFormat()

    def __init__(self, checkpoint: Checkpoint, target: ModelSpec) -> None:
        self.checkpoint = checkpoint
        self.target = target
        self.num_target_layers = len(target.architecture.layers)
        self._read_keys: set[str] = set()
        self._set_raw(checkpoint.json("config.json"))
        self._set_raw(self.translate())

    def translate(self) -> dict[str, Any]:
        """Return the config under the keys that its family reads. `get` sees it as it was saved."""
        return self.raw

    def _set_raw(self, raw: dict[str, Any]) -> None:
        self.raw = raw
        self.is_speculators = "speculators_model_type" in self.raw
        self._values = dict(self.raw)
        for section in _SECTIONS:
            entries = (self.raw.get(section) or {}).items()
            self._values |= {key: value for key, value in entries if value is not None}
        self._layer_config = self.raw
        if self.is_speculators:
            self._layer_config = self.require("transformer_layer_config")

    @property
    def is_for_gemma(self) -> bool:
        return architecture_name(self.target.checkpoint.json("config.json")).startswith("Gemma4")

    @property
    def family_name(self) -> str:
        """Return the name by which the checkpoint gives its family: a method or an architecture."""
        if self.is_speculators:
            return str(self.require("speculators_model_type"))
        name = architecture_name(self.raw)
        # The first EAGLE-3 checkpoints call themselves plain Llamas.
        if name == "LlamaForCausalLM" and self.get("draft_vocab_size"):
            return "eagle3"
        return name

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's value, or `default` if it is missing or null."""
        self._read_keys.add(key)
        value = self._values.get(key)
        return default if value is None else value

    def get_flag(self, *names: str, default: bool) -> bool:
        """Return a flag that exporters name differently. The first name that is set rules."""
        self._read_keys.update(names)
        for name in names:
            if self.get(name) not in (None, True, False):
                raise self.unsupported(name)
            if self.get(name) is not None:
                return bool(self.get(name))
        return default

    def require(self, key: str) -> Any:
        if self.get(key) in (None, []):
            raise SetupError(f"the drafter {self.checkpoint.name} lacks {key} in its config.json")
        return self._values[key]

    def get_int(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        """Return an integer. Without a default, the key is required."""
        value = self.require(key) if default is None else self.get(key, default)
        if not isinstance(value, int) or value < minimum:
            raise self.unsupported(key)
        return value

    def unsupported(self, key: str) -> SetupError:
        """Return the error that refuses this key's value."""
        return self.checkpoint.unsupported(key, self._values.get(key))

    def refuse_unless(self, key: str, *followed_values: object) -> None:
        """Refuse any other value of a key. The key may be missing, or null."""
        if self.get(key) not in (None, *followed_values):
            raise self.unsupported(key)

    def wrong_target(self, problem: str) -> WrongTargetError:
        return WrongTargetError(
            f"the drafter {self.checkpoint.name} was made for another model than "
            f"{self.target.checkpoint.name}: {problem}. Use that model's drafter, or --draft none."
        )

    def check_unread_keys(self) -> None:
        """Once a family has read its keys, refuse or warn of those that it has passed over."""
        for key, neutral_values in FAMILY_KEYS.items():
            if key not in self._read_keys:
                self.refuse_unless(key, *neutral_values)
        drafter_keys = {key for name in _DRAFTER_SECTIONS for key in self.raw.get(name) or {}}
        if unread_keys := drafter_keys - self._read_keys - {*INERT_KEYS}:
            log.warning(
                "%s has config keys that nothing reads, so it may not draft as its authors meant. "
                "Unread: %s",
                self.checkpoint.name,
                ", ".join(sorted(unread_keys)),
            )

    def architecture(self, model_type: str | None = None) -> Architecture:
        """Return the drafter's layers as causal ones. `model_type` overrules the config's."""
        model_type = model_type or self._layer_config.get("model_type", "qwen3")
        if model_type not in _LAYER_FAMILIES:
            raise self.checkpoint.unsupported("model_type", model_type)
        architecture = self.architecture_of(_LAYER_FAMILIES[model_type])

        # Llama itself has no such key, but the drafters that are made of its layers use it.
        if model_type == "llama" and self.get("use_sliding_window") and not self.get("layer_types"):
            architecture = architecture.with_window(self.get_int("sliding_window"))
        return architecture

    def architecture_of(self, family: type[Family]) -> Architecture:
        """Return the drafter's layers as this model family reads them."""
        for key, neutral_values in UNSUPPORTED_KEYS.items():
            self.refuse_unless(key, *neutral_values)
        architecture = family(self.checkpoint, self._layer_config).architecture()
        self._check_sizes(architecture)
        return architecture

    def block_architecture(self, *, sliding_window_non_causal: bool) -> Architecture:
        """Return the layers of a drafter that fills a draft block in one pass.

        They have QK norms, and the block's positions attend to each other in both directions,
        except that a sliding layer is causal unless a key says otherwise. The argument is the
        family's default for the `speculators` key of that name.
        """
        architecture = self.architecture(None if self.is_speculators else "qwen3")
        is_sliding = [kind == "sliding_attention" for kind in self.get("layer_types", [])]
        if not is_sliding:
            is_sliding = [layer.attention.window is not None for layer in architecture.layers]
        if self.get("use_swa"):
            # ModelOpt trains with this window on every layer. vLLM agrees, unless only some slide.
            if any(is_sliding) and not all(is_sliding):
                raise self.unsupported("use_swa")
            window_key = "swa_window_size" if self.get("swa_window_size") else "sliding_window"
            architecture = architecture.with_window(self.get_int(window_key))
        sliding_is_causal = True
        if self.is_speculators:
            sliding_is_causal = not self.get("sliding_window_non_causal", sliding_window_non_causal)

        layers = [
            layer.with_attention(
                causal=self.get_flag("is_causal", "causal", default=slides and sliding_is_causal),
                q_norm=NormSpec(name="q_norm", eps=architecture.norm_eps),
                k_norm=NormSpec(name="k_norm", eps=architecture.norm_eps),
            )
            for layer, slides in zip(architecture.layers, is_sliding, strict=True)
        ]
        return replace(architecture, layers=tuple(layers))

    def as_model(self) -> ModelSpec:
        """Describe the checkpoint as a whole language model."""
        return describe_model(self.checkpoint)

    def aux_layer_ids(
        self,
        key: str,
        *,
        first_layer_id: int,
        last_is_normed: bool = False,
        default: Iterable[int] | None = None,
    ) -> tuple[int, ...]:
        """Return the target's layers that `key` lists, counted as `Transformer` counts them.

        Under `key`, the output of the target's first layer has the id `first_layer_id`, 0 or 1.
        The id before it is the embedding's. With `last_is_normed`, the last layer's id stands for
        its output after the final norm.
        """
        num_layers = self.num_target_layers
        listed_ids = list(self.require(key) if default is None else self.get(key, default))
        if not listed_ids:
            raise self.unsupported(key)
        layer_ids = []
        for listed_id in listed_ids:
            layer_id = listed_id - first_layer_id
            if not isinstance(layer_id, int) or not -1 <= layer_id < num_layers:
                raise self.wrong_target(f"its {key} are {listed_ids}, of {num_layers} layers")
            if last_is_normed and layer_id == num_layers - 1:
                layer_id = num_layers
            layer_ids.append(layer_id)
        return tuple(layer_ids)

    def token_id(self, key: str) -> int:
        token_id = self.require(key)
        if not 0 <= token_id < self.target.architecture.vocab_size:
            raise self.wrong_target(f"its {key} {token_id} is outside the vocabulary")
        return int(token_id)

    def draft_vocab_size(self) -> int:
        """Return how many tokens the drafter's LM head has."""
        vocab_size = self.target.architecture.vocab_size
        size = self.get_int("draft_vocab_size", vocab_size)
        if size > vocab_size:
            raise self.wrong_target(f"its draft_vocab_size is {size}, of {vocab_size} tokens")
        return size

    def shortlist(self) -> tuple[int, ...]:
        """Return the few ids that nearly all of the target's tokens have, or none if not known.

        They are the first `shortlist_size` of `shortlist_token_ids`, or else the lowest ids.
        """
        size = self.get_int("shortlist_size", 0, minimum=0)
        all_ids = range(self.target.architecture.vocab_size)
        token_ids = self.get("shortlist_token_ids")
        if token_ids is None:
            return tuple(all_ids[:size])
        are_ids = isinstance(token_ids, list) and all(
            type(token_id) is int and token_id in all_ids for token_id in token_ids
        )
        if not are_ids or len(set(token_ids)) < len(token_ids):
            raise SetupError(
                f"{self.checkpoint.name}: shortlist_token_ids are not distinct tokens of the model"
            )
        return tuple(token_ids[:size])

    def num_draft_tokens(self, default: int) -> int:
        """Return the K that the checkpoint recommends, if it recommends one."""
        settings = self.get("speculators_config", {})
        for method in settings.get("proposal_methods", []):
            if method.get("proposal_type") == settings.get("default_proposal_method"):
                return max(1, int(method.get("speculative_tokens", default)))
        return default

    def _check_sizes(self, architecture: Architecture) -> None:
        target = self.target.architecture
        # A drafter is as wide as its target, unless it gives the target's width apart.
        width_key = "target_hidden_size" if self.get("target_hidden_size") else "hidden_size"
        for key, size, target_size in (
            (width_key, self.get(width_key, architecture.hidden_size), target.hidden_size),
            ("vocab_size", architecture.vocab_size, target.vocab_size),
            ("num_target_layers", self.get("num_target_layers"), self.num_target_layers),
        ):
            if size and size != target_size:
                raise self.wrong_target(f"its {key} is {size}, the model's {target_size}")
