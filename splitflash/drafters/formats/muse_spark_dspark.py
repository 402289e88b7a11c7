"""Reads the DSpark for Muse Spark, which is made of that model's layers with a dense MLP.

transformers has no class for it, so this follows vLLM's `models/muse_spark/common/dspark.py`.
Its config has other keys than the target's, and its modules have other names.
"""

import re
from dataclasses import replace
from typing import Any

from splitflash.drafters.block_format import BlockFormat
from splitflash.drafters.config import DrafterConfig
from splitflash.models.families.muse_spark import MuseSpark
from splitflash.models.spec import Architecture, LayerSpec

# We run only the published drafter's kind of layer. Left out, these keys would mean another kind.
_REQUIRED_VALUES: dict[str, object] = {
    "norm_zero_centered_gamma": True,
    "post_norm_affine": False,
    "use_attn_o_gate": True,
    "use_attn_o_norm": True,
    "use_ffn_learnable_scales": True,
    "use_residual_gate": True,
}
# These may be left out.
_DEFAULT_VALUES: dict[str, object] = {
    "causal": True,
    "draft_position_mode": "rope",
    "every_n_layers_global": None,
    "every_n_layers_nope": None,
    "non_linearity": "swiglu",
    "norm_affine": True,
    "post_norm_gain_center_type": "one",
    "rope_is_neox_style": False,
    "use_qk_norm": True,
    "use_rope": True,
    "use_sqrt_attn_scaling": False,
}
# Divided by sqrt(head_dim), this is what the target's config calls `qk_scale_factor`.
_QUERY_SCALE = 43.7840518911
# The logits are multiplied by this power of `hidden_size / base_width`.
_WIDTH_EXPONENT_OF_METAP_MODE = {"mup": -1.0, "sp": -0.5}


class MuseSparkDSparkConfig(DrafterConfig):
    block_format = BlockFormat(
        last_aux_layer_is_normed=False, norms_context_in_each_layer=True, scales_markov_bias=True
    )

    @property
    def family_name(self) -> str:
        return "dspark"

    def translate(self) -> dict[str, Any]:
        self._refuse_other_layers()
        hidden_size = self.get_int("hidden_size")
        num_layers = self.get_int("num_hidden_layers")
        eps = self.get("rms_norm_eps", 1e-5)
        theta = self.get("rope_theta", 500_000)
        return self.raw | {
            "num_target_layers": self.get("target_num_hidden_layers"),  # its own counts the taps
            "intermediate_size": int(self.get("ffn_dim_multiplier", 1) * hidden_size),
            "mlp_layer_types": ["dense"] * num_layers,
            "layer_rope_theta": [theta] * num_layers,
            "rope_parameters": {"rope_type": "default", "rope_theta": theta},
            "rope_is_neox_style": None,  # other formats are refused for this key
            "qk_scale_factor": _QUERY_SCALE / self.get_int("head_dim") ** 0.5,
            "rms_norm_eps": eps,
            "post_norm_eps": self.get("rms_post_norm_eps", eps),
        }

    def block_architecture(self, *, sliding_window_non_causal: bool) -> Architecture:
        architecture = self.architecture_of(MuseSpark)
        return replace(
            architecture,
            layers=tuple(_as_saved(layer) for layer in architecture.layers),
            # Two things differ from the target, whatever the config has copied from it.
            has_centred_norms=True,
            has_embedding_norm=False,
            logit_scale=self._logit_scale(),
            logit_soft_cap=self.get("output_soft_cap_temp"),
        )

    def _refuse_other_layers(self) -> None:
        for key in _REQUIRED_VALUES:
            self.require(key)
        for key, value in (_REQUIRED_VALUES | _DEFAULT_VALUES).items():
            self.refuse_unless(key, value)
        if self.require("moe").get("is_enabled", True):
            raise self.unsupported("moe")
        if self.get("gated_delta_net", {}).get("enable"):
            raise self.unsupported("gated_delta_net")
        if set(self.require("layer_types")) != {"sliding_attention"}:
            raise self.unsupported("layer_types")
        # vLLM takes the windows only from this list, which may be saved as a string.
        windows = re.findall(r"\w+", str(self.require("global_attn_cfg")))
        if set(windows) != {str(self.get_int("sliding_window"))}:
            raise self.unsupported("global_attn_cfg")

    def _logit_scale(self) -> float:
        metap = self.get("metap", {})
        if not metap.get("use_metap") or not metap.get("router_has_one_inf_dim", True):
            return 1.0
        mode = metap.get("metap_mode", "mup")
        if mode not in _WIDTH_EXPONENT_OF_METAP_MODE:
            raise self.checkpoint.unsupported("metap_mode", mode)
        relative_width = self.get_int("hidden_size") / metap.get("base_width", 256)
        return float(relative_width ** _WIDTH_EXPONENT_OF_METAP_MODE[mode])


def _as_saved(layer: LayerSpec) -> LayerSpec:
    """Give one of the target's layers the names and the order of rows that this format saves."""
    feed_forward_residual = layer.feed_forward_residual
    assert feed_forward_residual.branch_norm
    return LayerSpec(
        mixer_norm=replace(layer.mixer_norm, name="self_attn.pre_qkv_proj_norm"),
        mixer=replace(layer.attention, output_gate_name="o_gate_proj", has_interleaved_rope=True),
        mixer_residual=replace(layer.mixer_residual, gate_name="add_attn.gate"),
        feed_forward_norm=replace(layer.feed_forward_norm, name="pre_ffn_norm"),
        feed_forward=replace(layer.feed_forward, name="feed_forward"),
        feed_forward_residual=replace(
            feed_forward_residual,
            branch_norm=replace(feed_forward_residual.branch_norm, name="post_ffn_norm"),
            gate_name="add_ffn.gate",
        ),
    )
