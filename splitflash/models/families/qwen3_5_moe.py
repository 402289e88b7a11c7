"""Describes Qwen3.5-MoE: Qwen3.5's mixers, with softmax-routed experts and a gated shared one."""

from typing import ClassVar

from splitflash.models.families.qwen3_5 import Qwen3_5
from splitflash.models.spec import MlpSpec, MoESpec
from splitflash.models.wrapper import Wrapper


class Qwen3_5Moe(Qwen3_5):
    architecture_name = "Qwen3_5MoeForCausalLM"
    model_type = "qwen3_5_moe_text"
    wrapper: ClassVar[Wrapper | None] = Wrapper(
        architecture_name="Qwen3_5MoeForConditionalGeneration",
        model_type="qwen3_5_moe",
        towers=("model.visual",),
    )

    def feed_forward(self, layer_id: int) -> MlpSpec | MoESpec:
        # These keys are Qwen3-Next's. For this family, transformers ignores them.
        self.refuse_unless("norm_topk_prob", True)
        self.refuse_unless("mlp_only_layers", [])
        self.refuse_unless("decoder_sparse_step", 1)
        return self.experts(renormalize=True)

    def experts(self, *, renormalize: bool) -> MoESpec:
        config = self.config
        shared_size = config.shared_expert_intermediate_size
        if shared_size < 1:
            raise self.unsupported("shared_expert_intermediate_size")
        return MoESpec(
            name="mlp",
            num_experts=config.num_experts,
            num_experts_per_token=self.top_k("num_experts_per_tok", config.num_experts),
            intermediate_size=config.moe_intermediate_size,
            renormalize=renormalize,
            shared_expert=MlpSpec(name="shared_expert", intermediate_size=shared_size),
            shared_expert_gate_name="shared_expert_gate",
        )
