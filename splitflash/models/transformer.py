"""Runs a model of any family: an embedding, the layers that its spec lists, and an LM head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.kernels.interface import Caches
from splitflash.models.cache_groups import CacheGroup
from splitflash.models.layers.decoder import DecoderLayer, run_layers, with_replay
from splitflash.models.layers.delta_net import GatedDeltaNet
from splitflash.models.layers.embedding import VocabTable
from splitflash.models.layers.rope import RopeTables
from splitflash.models.spec import ModelSpec
from splitflash.models.weights import Weights


class Transformer:
    """Holds one rank's weights of a model.

    `aux_layer_ids` are the layers whose outputs a drafter reads. The embedding counts as layer -1,
    and the final norm as the layer after the last.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        max_positions: int,
        cache_groups: Sequence[CacheGroup],
        aux_layer_ids: Sequence[int] = (),
    ) -> None:
        architecture = spec.architecture
        names = spec.as_stored(weights).names
        table_shape = (architecture.vocab_size, architecture.hidden_size)
        rope_tables = RopeTables(max_positions, weights.device)
        self.kernels = weights.kernels
        self.aux_layer_ids = aux_layer_ids

        self.embedding = VocabTable.load(weights, names.embedding, *table_shape, can_embed=True)
        # transformers rounds this factor to the model's dtype.
        self._embedding_scale = torch.tensor(
            architecture.embedding_scale, dtype=weights.dtype
        ).item()
        self._embedding_norm = None
        if architecture.has_embedding_norm:
            self._embedding_norm = weights.bare_norm(
                architecture.hidden_size, architecture.norm_eps
            )
        self.layers = [
            DecoderLayer(
                architecture,
                layer_id,
                weights,
                names.layer(layer_id),
                rope_tables=rope_tables,
                cache_groups=cache_groups,
            )
            for layer_id in range(len(architecture.layers))
        ]
        self.norm = weights.norm(
            names.final_norm,
            architecture.hidden_size,
            architecture.norm_eps,
            is_centred=architecture.has_centred_norms,
        )
        if spec.tie_word_embeddings:
            self.lm_head = self.embedding
            # Some checkpoints save a copy of the embedding there. Any other head gets the warning.
            weights.skip_if_copy(names.lm_head, original=names.embedding)
        else:
            self.lm_head = VocabTable.load(weights, names.lm_head, *table_shape, can_embed=True)
        self._logit_scale = architecture.logit_scale
        self._logit_soft_cap = architecture.logit_soft_cap
        self._run_forward = with_replay(self._forward, weights)

    def __call__(self, token_ids: Tensor, caches: Caches) -> list[Tensor]:
        """Return the final hidden states, then the aux hidden states, each `[token, hidden]`."""
        return self._run_forward(caches, token_ids)

    def embed(self, token_ids: Tensor) -> Tensor:
        """Return what the first layer reads. `embedding.embed` gives the table's raw rows."""
        x = self.embedding.embed(token_ids)
        if self._embedding_scale != 1:
            x = self.kernels.scale(x, self._embedding_scale)
        if self._embedding_norm:
            x = self.kernels.norm(x, self._embedding_norm)
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Return the model's logits. `lm_head.logits` gives them before any scale and cap."""
        logits = self.lm_head.logits(hidden_states)
        if self._logit_scale != 1 or self._logit_soft_cap:
            logits = self.kernels.scale(logits, self._logit_scale, self._logit_soft_cap)
        return logits

    def commit_state(self, num_tokens: Tensor, caches: Caches) -> None:
        """Apply the tokens that verification has kept to the recurrent layers' state.

        `caches` are those of the pass, and `num_tokens` has a count for each of its sequences.
        """
        self.kernels.replay(self._commit_state, caches, num_tokens)

    def _commit_state(self, caches: Caches, num_tokens: Tensor) -> list[Tensor]:
        for layer in self.layers:
            if isinstance(layer.mixer, GatedDeltaNet):
                layer.mixer.commit(num_tokens, caches)
        return []

    def _forward(self, caches: Caches, token_ids: Tensor) -> list[Tensor]:
        embeddings = self.embed(token_ids)
        hidden_states, outputs = run_layers(
            self.layers, self.norm, embeddings, caches, self.aux_layer_ids
        )
        outputs[-1] = embeddings
        outputs[len(self.layers)] = hidden_states
        return [hidden_states, *(outputs[layer_id] for layer_id in self.aux_layer_ids)]
