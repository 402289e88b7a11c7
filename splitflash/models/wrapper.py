"""Finds the language model inside a multimodal checkpoint. We serve only its text."""

from dataclasses import dataclass
from typing import Any

from splitflash.models.spec import ModuleNames

# transformers reads these keys of the wrapper, so they overrule those of its text config.
_OUTER_KEYS = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    """Describes a class that holds a family's language model beside towers for other inputs."""

    architecture_name: str  # as in a config's `architectures`
    model_type: str
    towers: tuple[str, ...]  # the modules that text does not pass through
    language_model: str = "model.language_model"
    lm_head: str = "lm_head"

    @property
    def names(self) -> ModuleNames:
        return ModuleNames(
            embedding=f"{self.language_model}.embed_tokens",
            layers=f"{self.language_model}.layers",
            final_norm=f"{self.language_model}.norm",
            lm_head=self.lm_head,
        )


def text_config(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a config's language model, whether it is wrapped or not."""
    if "text_config" not in raw_config:
        return raw_config
    outer = {key: raw_config[key] for key in _OUTER_KEYS if raw_config.get(key) is not None}
    return dict(raw_config["text_config"]) | outer
