"""Describes GLM-4.5: partial RoPE, a few dense layers, and then sigmoid-routed experts."""

from splitflash.models.families.base import Family
from splitflash.models.spec import LayerSpec, MlpSpec, MoESpec, MtpLayerSpec


class Glm4Moe(Family):
    architecture_name = "Glm4MoeForCausalLM"
    model_type = "glm4_moe"
    has_partial_rope = True

    def layer(self, layer_id: int) -> LayerSpec:
        is_dense = layer_id < self.config.first_k_dense_replace
        return self._layer(window=self.layer_window(layer_id), is_dense=is_dense)

    def mtp_layers(self) -> tuple[MtpLayerSpec, ...]:
        num_layers: int = self.config.num_mtp_layers or 0
        first_id: int = self.config.num_hidden_layers  # they are numbered on from the model's
        return tuple(self._mtp_layer(self.names.layer(first_id + i)) for i in range(num_layers))

    def _mtp_layer(self, module: str) -> MtpLayerSpec:
        return MtpLayerSpec(
            module=module,
            embedding_norm=self.norm(f"{module}.enorm"),
            hidden_norm=self.norm(f"{module}.hnorm"),
            input_proj_name=f"{module}.eh_proj",
            decoder_name=module,
            decoder=self._layer(window=None, is_dense=False),
            final_norm=self.norm(f"{module}.shared_head.norm"),
            table_copy_names=(f"{module}.embed_tokens", f"{module}.shared_head.head"),
        )

    def _layer(self, *, window: int | None, is_dense: bool) -> LayerSpec:
        attention = self.attention(rope=self.rope, window=window, qk_norm=self.config.use_qk_norm)
        if is_dense or not self.config.num_local_experts:
            return self.pre_norm_layer(attention, self.mlp())
        return self.pre_norm_layer(attention, self._experts())

    def _experts(self) -> MoESpec:
        config = self.config
        self._check_routing()
        shared_expert = None
        if shared_size := config.moe_intermediate_size * config.n_shared_experts:
            shared_expert = MlpSpec(name="shared_experts", intermediate_size=shared_size)
        return MoESpec(
            name="mlp",
            num_experts=config.num_local_experts,
            num_experts_per_token=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
            routed_scale=float(config.routed_scaling_factor),
            score_bias_name="gate.e_score_correction_bias",
            num_groups=config.n_group,
            num_groups_per_token=config.topk_group,
            shared_expert=shared_expert,
        )

    def _check_routing(self) -> None:
        config = self.config
        if config.n_group < 1 or config.num_local_experts % config.n_group:
            raise self.unsupported("n_group")
        # A group's score is the sum of its best two experts' scores.
        group_size = config.num_local_experts // config.n_group
        if config.n_group > 1 and group_size < 2:
            raise self.unsupported("n_group")
        if not 0 < config.topk_group <= config.n_group:
            raise self.unsupported("topk_group")
        if not 0 < config.num_experts_per_tok <= group_size * config.topk_group:
            raise self.unsupported("num_experts_per_tok")
