"""This is the DFlash 2 student, which adds two things to DFlash.

- Short causal convolutions along the draft block surround each attention and each MLP.
- A selector rescores each draft position's best candidates, given the token before that position.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.drafters.dflash2 import convolve
from splitflash.training.distillation import DistillationTargets, LossOutput
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.attention import ContextKV
from splitflash.training.students.codebook import CODEBOOK_RANK, SMALL_INIT_GAIN, Codebook
from splitflash.training.students.dflash import DFlashLayer, DFlashStudent
from splitflash.training.students.layers import DecoderConfig, make_linear
from splitflash.training.teacher import Teacher

_CONV_KERNEL_SIZE = 2
_CONV_GROUP_SIZE = 16  # this many channels share one dynamic weight
_SELECTOR_TOP_K = 16


class ConvolutionPair(nn.Module):
    """These two convolutions go before and after an attention or an MLP.

    Each one's kernel is the sum of a learned base and a dynamic part. The sublayer's input gives
    the dynamic parts of both. At first both convolutions are close to the identity.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.zeros(2, _CONV_KERNEL_SIZE, hidden_size))
        self.base_kernel.data[:, 0] = 1  # index 0 of a kernel weighs the position itself
        num_dynamic_weights = 2 * _CONV_KERNEL_SIZE * hidden_size // _CONV_GROUP_SIZE
        self.kernel_projection = make_linear(hidden_size, num_dynamic_weights, gain=0.01)

    def convolve_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the convolved input, and the dynamic kernel to pass to `convolve_output`.

        `x` is `[num_anchors, block_size, hidden_size]`, and a dynamic kernel is
        `[num_anchors, block_size, kernel_size, num_groups]`.
        """
        dynamic_kernels = self.kernel_projection(x).unflatten(2, (2, _CONV_KERNEL_SIZE, -1))
        input_kernel, output_kernel = dynamic_kernels.unbind(2)
        return convolve(x, self.base_kernel[0], input_kernel), output_kernel

    def convolve_output(self, x: Tensor, dynamic_kernel: Tensor) -> Tensor:
        return convolve(x, self.base_kernel[1], dynamic_kernel)


class DFlash2Layer(DFlashLayer):
    """This is DFlash's layer with a pair of convolutions around each of its two sublayers."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.attention_conv = ConvolutionPair(config.hidden_size)
        self.mlp_conv = ConvolutionPair(config.hidden_size)

    def forward(
        self, hidden_states: Tensor, positions: Tensor, context: ContextKV, anchor_rows: Tensor
    ) -> Tensor:
        x = self.input_layernorm(hidden_states)
        x, output_kernel = self.attention_conv.convolve_input(x)
        x = self.attend(x, positions, context, anchor_rows)
        hidden_states = hidden_states + self.attention_conv.convolve_output(x, output_kernel)

        x = self.post_attention_layernorm(hidden_states)
        x, output_kernel = self.mlp_conv.convolve_input(x)
        x = self.mlp(x)
        return hidden_states + self.mlp_conv.convolve_output(x, output_kernel)


class CandidateSelector(nn.Module):
    """The selector scores how well each candidate follows the previous token, in a given state."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.predecessor_codebook = Codebook(teacher)
        self.successor_codebook = Codebook(teacher, gain=SMALL_INIT_GAIN)
        self.hidden_projection = make_linear(teacher.hidden_size, CODEBOOK_RANK)

    def forward(
        self, draft_states: Tensor, previous_token_ids: Tensor, candidate_ids: Tensor
    ) -> Tensor:
        """Return a bias for the logits, as `[num_drafts, num_candidates]`."""
        predecessors = self.predecessor_codebook(previous_token_ids)
        queries = predecessors * self.hidden_projection(draft_states)
        return F.linear(queries, self.successor_codebook(candidate_ids))


class DFlash2Student(DFlashStudent):
    """This student trains the selector with the answer's true previous token at each position."""

    layer_class = DFlash2Layer

    def __init__(
        self, teacher: Teacher, aux_layer_ids: tuple[int, ...], calibration_batch: Minibatch
    ) -> None:
        super().__init__(teacher, aux_layer_ids, calibration_batch)
        self.candidate_selector = CandidateSelector(teacher)
        self.selector_top_k = min(_SELECTOR_TOP_K, teacher.vocab_size)

    def draft_loss(
        self, targets: DistillationTargets, draft_states: Tensor, rows: Tensor, loss_weights: Tensor
    ) -> LossOutput:
        logits = targets.logits(draft_states)
        previous_token_ids = targets.batch.token_ids[rows]
        bias = self.candidate_selector(draft_states, previous_token_ids, targets.candidate_ids)
        rescored_logits = logits + bias
        if not self.training:
            # In serving, the selector chooses only among the best of the plain logits.
            cutoffs = logits.topk(self.selector_top_k).values[:, -1:]
            rescored_logits[logits < cutoffs] = -torch.inf

        # The plain logits have a loss too, since they must put the right token among their best.
        plain = targets.loss(logits, rows, loss_weights)
        rescored = targets.loss(rescored_logits, rows, loss_weights)
        return LossOutput((plain.loss + rescored.loss) / 2, rescored.is_correct)

    def export_config(self) -> dict[str, Any]:
        dflash_config = self._input_config() | {
            "conv_kernel_size": _CONV_KERNEL_SIZE,
            "conv_group_size": _CONV_GROUP_SIZE,
            "selector_rank": CODEBOOK_RANK,
            "selector_top_k": self.selector_top_k,
        }
        return self._common_config("DFlash2DraftModel") | {"dflash_config": dflash_config}

    def export_tensors(self) -> dict[str, Tensor]:
        tensors = super().export_tensors()
        codebooks = {
            "candidate_selector.predecessor_codebook": self.candidate_selector.predecessor_codebook,
            "candidate_selector.successor_codebook": self.candidate_selector.successor_codebook,
        }
        # This family's checkpoints name a table without ".weight".
        for name, codebook in codebooks.items():
            del tensors[f"{name}.weight"]
            tensors[name] = codebook.export_table()
        return tensors
