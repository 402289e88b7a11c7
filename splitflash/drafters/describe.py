"""Reads a drafter's config, as its authors publish it, and checks that it fits the target."""

from pathlib import Path
from typing import Any

from splitflash.drafters.base import DrafterSpec
from splitflash.drafters.dflash import DFlashSpec
from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import (
    describe_architecture,
    layer_windows,
    parse_config,
    reading_config,
    unsupported,
)
from splitflash.models.spec import ModelSpec, Visibility

BUNDLED = Checkpoint("the bundled drafter", Path(__file__).parent / "starter")
BUNDLED_SHORTLIST = 4096  # it seldom guesses a rarer token, and the whole head costs more than it

_UNSUPPORTED_KEYS = (
    "attention_sink_bias",
    "attention_value_scale",
    "use_swa",
    "backbone_rotary_base",
)


class MisfitError(SetupError):
    """The drafter is sound, but was made for another model."""


def describe_drafter(checkpoint: Checkpoint, target: ModelSpec) -> DrafterSpec:
    with reading_config(checkpoint):
        return _describe_dflash(checkpoint, target)


def _describe_dflash(checkpoint: Checkpoint, target: ModelSpec) -> DrafterSpec:
    raw = checkpoint.json("config.json")
    name = (raw.get("architectures") or [raw.get("model_type")])[0]
    if name != "DFlashDraftModel":
        raise SetupError(
            f"the drafter {checkpoint.name} has the architecture {name}, which is not supported. "
            "A drafter must be a DFlashDraftModel."
        )
    keys: dict[str, Any] = raw | (raw.get("dflash_config") or {})
    for key in _UNSUPPORTED_KEYS:
        if keys.get(key):
            raise unsupported(checkpoint, key, keys[key])
    for key in ("target_layer_ids", "mask_token_id"):
        if keys.get(key) in (None, []):
            raise SetupError(f"the drafter {checkpoint.name} lacks {key} in its config.json")

    config = parse_config(checkpoint, "qwen3", raw)
    causal = raw.get("is_causal")
    layers = tuple(
        Visibility(kind == "sliding_attention" if causal is None else bool(causal), window)
        for kind, window in zip(config.layer_types, layer_windows(config), strict=True)
    )
    block_size = int(keys.get("block_size", 16))
    if block_size < 2:
        raise unsupported(checkpoint, "block_size", block_size)
    spec = DFlashSpec(
        checkpoint=checkpoint,
        architecture=describe_architecture(checkpoint, config, layers),
        taps=tuple(keys["target_layer_ids"]),
        block_size=block_size,
        max_drafts=block_size - 1,
        mask_token_id=keys["mask_token_id"],
        embedding_scale=float(keys.get("input_embedding_scale", 1)),
        logit_scale=float(keys.get("output_multiplier", 1)),
        logit_cap=max(float(keys.get("final_logit_softcapping") or 0), 0) or None,
    )
    _check_fit(spec, keys.get("num_target_layers"), target)
    return spec


def _check_fit(spec: DFlashSpec, target_layers: int | None, target: ModelSpec) -> None:
    ours, theirs = spec.architecture, target.architecture
    depth = len(theirs.layers)
    expected = {
        "hidden_size": (ours.hidden_size, theirs.hidden_size),
        "vocab_size": (ours.vocab_size, theirs.vocab_size),
        "num_target_layers": (target_layers or depth, depth),
    }
    problems = [f"its {key} is {a}, the model's {b}" for key, (a, b) in expected.items() if a != b]
    if not all(0 <= tap < depth for tap in spec.taps):
        problems.append(f"its target_layer_ids are {list(spec.taps)}, of {depth} layers")
    if not 0 <= spec.mask_token_id < theirs.vocab_size:
        problems.append(f"its mask_token_id {spec.mask_token_id} is outside the vocabulary")
    if problems:
        raise MisfitError(
            f"the drafter {spec.checkpoint.name} was made for another model than "
            f"{target.checkpoint.name}: {problems[0]}. Use that model's drafter, or --draft none."
        )
