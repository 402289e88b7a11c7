"""This is the DFlash 2 student, which adds two things to DFlash.

- Short causal convolutions along the draft block surround each attention and each MLP.
- A selector rescores each draft position's best candidates, given the token before that position.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.training.distillation import DistillationTargets, LossOutput
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.block_design import BlockDesign
from splitflash.training.students.codebook import SMALL_INIT_GAIN, Codebook
from splitflash.training.students.dflash import DFlashLayer, DFlashStudent, LayerCache
from splitflash.training.students.layers import make_linear
from splitflash.training.teacher import Teacher

_CONV_KERNEL_SIZE = 2  # a position and the one before it
# At first a sublayer reads this much of the position before, so that a draft builds on the last.
_INITIAL_PREVIOUS_WEIGHT = 0.6
# These index the two convolutions of a pair.
_INPUT = 0
_OUTPUT = 1


class ConvolutionPair(nn.Module):
    """These two convolutions go before and after an attention or an MLP.

    Each one's kernel is the sum of a learned base and a dynamic part. The sublayer's input gives
    the dynamic parts of both.
    """

    def __init__(self, design: BlockDesign) -> None:
        super().__init__()
        hidden_size = design.decoder.hidden_size
        self.base_kernel = nn.Parameter(torch.zeros(2, _CONV_KERNEL_SIZE, hidden_size))
        self.base_kernel.data[:, 0] = 1  # index 0 of a kernel weighs the position itself
        self.base_kernel.data[_INPUT, 1] = _INITIAL_PREVIOUS_WEIGHT
        num_dynamic_weights = 2 * _CONV_KERNEL_SIZE * hidden_size // design.conv_group_size
        self.kernel_projection = make_linear(hidden_size, num_dynamic_weights, gain=0.01)

    def convolve_input(self, x: Tensor, cache: LayerCache) -> tuple[Tensor, Tensor]:
        """Return the convolved input, and the dynamic kernel to pass to `convolve_output`.

        `x` is `[num_anchors, stage_len, hidden_size]`, and a dynamic kernel is
        `[num_anchors, stage_len, kernel_size, num_groups]`.
        """
        dynamic_kernels = self.kernel_projection(x).unflatten(2, (2, _CONV_KERNEL_SIZE, -1))
        input_kernel, output_kernel = dynamic_kernels.unbind(2)
        return self._convolve(_INPUT, x, input_kernel, cache), output_kernel

    def convolve_output(self, x: Tensor, dynamic_kernel: Tensor, cache: LayerCache) -> Tensor:
        return self._convolve(_OUTPUT, x, dynamic_kernel, cache)

    def _convolve(self, side: int, x: Tensor, dynamic_kernel: Tensor, cache: LayerCache) -> Tensor:
        """Mix each position with the one before it, which may be that of an earlier stage."""
        earlier, last = x.split([x.shape[1] - 1, 1], dim=1)
        before_stage = cache.conv_inputs.get((self, side), torch.zeros_like(last))
        previous = torch.cat([before_stage, earlier], dim=1)
        cache.conv_inputs[self, side] = last

        groups = (dynamic_kernel.shape[3], -1)
        own_base, previous_base = self.base_kernel[side].to(x.dtype).unflatten(1, groups)
        own_dynamic, previous_dynamic = dynamic_kernel[..., None].unbind(2)
        own_part = x * (own_base + own_dynamic).flatten(2)
        return own_part + previous * (previous_base + previous_dynamic).flatten(2)


class DFlash2Layer(DFlashLayer):
    """This is DFlash's layer with a pair of convolutions around each of its two sublayers."""

    def __init__(self, design: BlockDesign) -> None:
        super().__init__(design)
        self.attention_conv = ConvolutionPair(design)
        self.mlp_conv = ConvolutionPair(design)

    def forward(
        self, hidden_states: Tensor, positions: Tensor, cache: LayerCache, anchor_rows: Tensor
    ) -> Tensor:
        x = self.input_layernorm(hidden_states)
        x, output_kernel = self.attention_conv.convolve_input(x, cache)
        x = self.attend(x, positions, cache, anchor_rows)
        hidden_states = hidden_states + self.attention_conv.convolve_output(x, output_kernel, cache)

        x = self.post_attention_layernorm(hidden_states)
        x, output_kernel = self.mlp_conv.convolve_input(x, cache)
        x = self.mlp(x)
        return hidden_states + self.mlp_conv.convolve_output(x, output_kernel, cache)


class CandidateSelector(nn.Module):
    """The selector scores how well each candidate follows the previous token, in a given state."""

    def __init__(self, teacher: Teacher, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = Codebook(teacher, rank)
        self.successor_codebook = Codebook(teacher, rank, gain=SMALL_INIT_GAIN)
        self.hidden_projection = make_linear(teacher.hidden_size, rank)

    def forward(
        self, draft_states: Tensor, previous_token_ids: Tensor, successors: Tensor
    ) -> Tensor:
        """Return a bias for the logits, as `[num_drafts, top_k]`.

        `successors` has the vectors of each draft's candidates: `[num_drafts, top_k, rank]`.
        """
        predecessors = self.predecessor_codebook(previous_token_ids)
        queries = predecessors * self.hidden_projection(draft_states)
        return (successors * queries[:, None]).float().sum(dim=2)


class DFlash2Student(DFlashStudent):
    """This student trains the selector with the answer's true previous token at each position."""

    layer_class = DFlash2Layer

    def __init__(
        self,
        teacher: Teacher,
        aux_layer_ids: tuple[int, ...],
        calibration_batch: Minibatch,
        design_number: int,
    ) -> None:
        super().__init__(teacher, aux_layer_ids, calibration_batch, design_number)
        self.candidate_selector = CandidateSelector(teacher, self.design.codebook_rank)
        self.selector_top_k = min(self.design.selector_top_k, teacher.vocab_size)

    def draft_loss(
        self, targets: DistillationTargets, draft_states: Tensor, rows: Tensor, loss_weights: Tensor
    ) -> LossOutput:
        logits = targets.logits(draft_states)
        # As in serving, the selector chooses only among the best of the plain logits.
        top_columns = logits.detach().topk(self.selector_top_k, sorted=False).indices
        selector = self.candidate_selector
        successors = F.embedding(top_columns, selector.successor_codebook(targets.candidate_ids))
        bias = selector(draft_states, targets.batch.token_ids[rows], successors)
        return targets.rescored_loss(logits, top_columns, bias, rows, loss_weights)

    def export_config(self) -> dict[str, Any]:
        dflash_config = self._dflash_keys() | {
            "conv_kernel_size": _CONV_KERNEL_SIZE,
            "conv_group_size": self.design.conv_group_size,
            "selector_rank": self.design.codebook_rank,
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
