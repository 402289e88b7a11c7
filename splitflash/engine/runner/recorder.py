"""Records the target's hidden states for training.

They are a per-token cache group, and are paged with the target's KV. So a prefix that many samples
share is computed once.
"""

import torch
from torch import Tensor

from splitflash.kernels.interface import Caches
from splitflash.models.cache_groups import RECORDED_HIDDEN_STATES


class HiddenStateRecorder:
    """Writes and reads the recorded group, whose tensor is `[page, layer, token, hidden]`."""

    def store(self, token_ids: Tensor, aux_hidden_states: list[Tensor], caches: Caches) -> None:
        pages, metadata = caches[RECORDED_HIDDEN_STATES]
        page_size = pages.shape[2]
        page_ids = metadata.slot_mapping // page_size
        offsets = metadata.slot_mapping % page_size
        pages[page_ids, :, offsets] = torch.stack(aux_hidden_states, dim=1)

    @staticmethod
    def read(caches: dict[str, Tensor], page_ids: list[int], num_tokens: int) -> Tensor:
        """Return one sequence's recorded states, as `[token, layer, hidden]`."""
        pages = caches[RECORDED_HIDDEN_STATES][page_ids]
        return pages.transpose(1, 2).flatten(0, 1)[:num_tokens]
