"""Describes Qwen2 and Qwen2.5, whose layers are Llama's.

Their Q, K and V have biases, which any projection loads if the checkpoint has them. transformers
turns `use_sliding_window` and `max_window_layers` into `layer_types`.
"""

from splitflash.models.families.llama import Llama


class Qwen2(Llama):
    architecture_name = "Qwen2ForCausalLM"
    model_type = "qwen2"
