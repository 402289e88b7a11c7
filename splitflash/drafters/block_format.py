"""Describes the ways in which formats of block drafters differ, where no config key says so."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BlockFormat:
    """Holds what a checkpoint's class implies. The defaults are those of DFlash's authors."""

    fc_name: str = "fc"
    hidden_norm_name: str = "hidden_norm"
    # Most are trained on transformers' `hidden_states`, whose last entry follows the final norm.
    last_aux_layer_is_normed: bool = True
    # The context passes through each layer's input norm, as the draft block does.
    norms_context_in_each_layer: bool = False
    # The logits' scale and cap come after DSpark's Markov bias has been added, and not before.
    scales_markov_bias: bool = False
