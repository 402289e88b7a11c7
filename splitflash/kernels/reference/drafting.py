"""The drafters' ops in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.interface import UNLISTED_LOGIT, AttentionMetadata, Shortlist
from splitflash.kernels.reference.linear import float_product


class ReferenceDraftingOps:
    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def store_hidden_states(
        self, states: Tensor, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        _, num_parts, page_size, part_dim = cache.shape
        width = states.shape[1]
        previous_states = states.roll(1, dims=0)
        first_tokens = metadata.query_start_loc[:-1]
        previous_states[first_tokens] = self.load_hidden_states(width, cache, metadata)

        # The write comes last: in a ring of pages, it may overwrite a state that was read above.
        padded = F.pad(states, (0, num_parts * part_dim - width))
        pages = metadata.slot_mapping // page_size
        offsets = metadata.slot_mapping % page_size
        cache[pages, :, offsets] = padded.unflatten(1, (num_parts, part_dim))
        return previous_states

    def load_hidden_states(self, width: int, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        page_size = cache.shape[2]
        positions = metadata.positions[metadata.query_start_loc[:-1]] - 1
        pages = metadata.block_table[metadata.request_slots, positions // page_size]
        states = cache[pages, :, positions % page_size].flatten(1)[:, :width]
        is_invisible = positions < metadata.first_visible
        return states.masked_fill(is_invisible[:, None], 0).contiguous()

    def shortlist_logits(self, x: Tensor, shortlist: Shortlist, request_slots: Tensor) -> Tensor:
        common_logits = float_product(x, shortlist.common)
        return complete_shortlist_logits(common_logits, x, shortlist, request_slots)

    def peak_probability(self, scores: Tensor) -> Tensor:
        return scores.softmax(dim=1).amax(dim=1)

    def convolve_blocks(
        self, x: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        num_blocks, block_size, _ = x.shape
        num_groups = dynamic_kernel.shape[2]
        dynamic_kernel = dynamic_kernel.unflatten(0, (num_blocks, block_size))
        grouped = x.unflatten(2, (num_groups, -1))
        output = base_kernel.new_zeros(())
        for offset, base_weight in enumerate(base_kernel.unflatten(1, (num_groups, -1))):
            earlier = F.pad(grouped, (0, 0, 0, 0, offset, 0))[:, :block_size]
            weight = base_weight + dynamic_kernel[:, :, offset, :, None]
            output = output + weight * earlier
        output = output.flatten(2).to(x.dtype)
        return output if residual is None else residual + output

    def top_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return logits.topk(count, dim=1)


def complete_shortlist_logits(
    common_logits: Tensor, x: Tensor, shortlist: Shortlist, request_slots: Tensor
) -> Tensor:
    """Return `[row, vocab]` with the common tokens' logits, and those of each request's own."""
    x_by_sequence = x.unflatten(0, (len(request_slots), -1)).float()
    own_logits = x_by_sequence @ shortlist.rows[request_slots].float().mT  # [sequence, row, entry]
    own_ids = shortlist.ids[request_slots, None].expand_as(own_logits)
    logits = own_logits.new_full((*own_logits.shape[:2], shortlist.vocab_size), UNLISTED_LOGIT)
    logits = logits.scatter_(2, own_ids, own_logits).flatten(0, 1)
    # Free entries hold a common id, so this also overwrites what they scattered.
    logits[:, : shortlist.common.outputs] = common_logits
    return logits
