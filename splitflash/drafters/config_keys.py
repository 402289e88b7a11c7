"""Lists the keys of drafters' configs that change the maths, and a few that do not.

A key that changes the maths comes with the values at which it has no effect. Null never has one.
"""

# No drafter family here follows these keys.
UNSUPPORTED_KEYS: dict[str, tuple[object, ...]] = {
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "attention_mode": ("gqa", "mha"),
    "backbone_rotary_base": (),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "hc_mult": (0,),
    "lilicorr_enabled": (False,),
    "quantization_config": ({},),
    # ModelOpt writes these into `eagle_config`.
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": (False,),
    "parallel_draft_step": (1,),
}

# Some families follow these keys. A family that never reads one must not run with it.
FAMILY_KEYS: dict[str, tuple[object, ...]] = {
    # DFlash, and the families that are built on it
    "is_causal": (True,),
    "causal": (True,),
    "use_swa": (False,),
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "logit_scale": (1,),
    "final_logit_softcapping": (0,),
    # DFlash 2
    "conv_kernel_size": (0,),
    "selector_rank": (0,),
    # DSpark
    "markov_rank": (0,),
    # EAGLE-3
    "fc_norm": (False,),
    "norm_before_fc": (False,),
    "norm_before_residual": (False,),
}

# Exporters leave these in `dflash_config` or `eagle_config`. They are about training, or about
# parts that a key above refuses.
INERT_KEYS = (
    "num_anchors",
    "loss_decay_gamma",
    "next_layer_regular",
    "parallel_draft_heads_num_layers",
)
