"""The teacher holds the parts of the target that training needs: its embedding and its LM head.

The target's layers are never loaded. The corpus has their last hidden state, from which the LM head
gives the target's logits again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.reference import ReferenceKernels
from splitflash.models.layers.embedding import VocabTable
from splitflash.models.spec import ModelSpec
from splitflash.models.weights import Weights
from splitflash.training.corpus import Sample
from splitflash.training.distillation import DistillationTargets
from splitflash.training.minibatch import Minibatch

_NUM_FREQUENT_CANDIDATES = 2560
_NUM_RANDOM_CANDIDATES = 512
_INITIAL_LOGIT_STD = 2.4
_SHORTLIST_SIZE = 4096


class Teacher:
    """A teacher lends its frozen tensors to a student, and makes the targets for each minibatch.

    Attributes:
        embedding: The target's raw embedding table, as `[vocab_size, hidden_size]` in float32.
        lm_head: The target's LM head, in the same shape and dtype.
        final_norm_weight: What the target's final RMSNorm multiplies by, as `[hidden_size]`.
        token_counts: How often each token occurs in the training samples, as `[vocab_size]`.
        shortlist_token_ids: The tokens that adaptive serving scores besides a request's own.
    """

    def __init__(self, model: ModelSpec, samples: Sequence[Sample], device: str) -> None:
        self.model = model
        self.device = device
        self.vocab_size = model.architecture.vocab_size
        self.hidden_size = model.architecture.hidden_size
        self.num_layers = len(model.architecture.layers)

        weights = Weights(model.checkpoint, ReferenceKernels(), torch.float32, device)
        model = model.as_stored(weights)
        table_shape = (self.vocab_size, self.hidden_size)
        self.embedding = weights.tensor(f"{model.names.embedding}.weight", *table_shape)
        if model.tie_word_embeddings:
            self.lm_head = self.embedding
        else:
            # A separate head may be quantized. Reading all of its rows gives them as floats.
            head_table = VocabTable.load(weights, model.names.lm_head, *table_shape, can_embed=True)
            self.lm_head = head_table.embed(torch.arange(self.vocab_size, device=device))
        self.final_norm_weight = weights.tensor(
            f"{model.names.final_norm}.weight", self.hidden_size
        )
        if model.architecture.has_centred_norms:
            self.final_norm_weight += 1

        token_ids = torch.cat([sample.token_ids for sample in samples])
        self.token_counts = torch.bincount(token_ids, minlength=self.vocab_size).to(device)
        num_frequent = min(_NUM_FREQUENT_CANDIDATES, self.vocab_size)
        self._frequent_token_ids = self.token_counts.topk(num_frequent).indices
        self.shortlist_token_ids = choose_shortlist(samples, self.vocab_size, _SHORTLIST_SIZE)

    def embed(self, token_ids: Tensor) -> Tensor:
        """Return what the target's first layer reads, which serving gives as aux layer -1.

        Unlike the rows of `embedding`, it has been through the target's scale or norm.
        """
        architecture = self.model.architecture
        embeddings = self.embedding[token_ids] * architecture.embedding_scale
        if architecture.has_embedding_norm:
            embeddings = F.rms_norm(embeddings, (self.hidden_size,), eps=architecture.norm_eps)
        return embeddings

    def embed_seen_tokens(self) -> Tensor:
        """Return `embed` of each distinct token of the corpus, in the order of their ids."""
        return self.embed(self.token_counts.nonzero()[:, 0])

    def initial_output_scale(self) -> float:
        """Return the initial weight for a student's final norm.

        A random state with channels of this size gives logits with a small standard deviation,
        whatever the scale of the LM head. So an untrained student is not confidently wrong.
        """
        return float(_INITIAL_LOGIT_STD / float(self.lm_head.std()) / self.hidden_size**0.5)

    def training_targets(self, batch: Minibatch) -> DistillationTargets:
        """Return targets for a sampled softmax, which covers only a part of the vocabulary.

        The whole LM head would be most of a step's cost. So both the teacher's and the student's
        softmax run over the corpus's most frequent tokens, the minibatch's own tokens, and a random
        few. The first two sets are the likely predictions. The random tokens give every other logit
        a gradient now and then.
        """
        random_ids = torch.randint(self.vocab_size, (_NUM_RANDOM_CANDIDATES,), device=self.device)
        parts = [self._frequent_token_ids, random_ids, batch.token_ids, batch.next_token_ids]
        candidate_ids = torch.cat(parts).unique()
        return self._targets(batch, candidate_ids, self.lm_head[candidate_ids])

    def evaluation_targets(self, batch: Minibatch) -> DistillationTargets:
        """Return targets that cover the whole vocabulary."""
        candidate_ids = torch.arange(self.vocab_size, device=self.device)
        return self._targets(batch, candidate_ids, self.lm_head)

    def _targets(
        self, batch: Minibatch, candidate_ids: Tensor, lm_head: Tensor
    ) -> DistillationTargets:
        architecture = self.model.architecture
        return DistillationTargets(
            batch,
            candidate_ids,
            lm_head,
            logit_scale=architecture.logit_scale,
            logit_soft_cap=architecture.logit_soft_cap,
        )


def choose_shortlist(samples: Sequence[Sample], vocab_size: int, size: int) -> list[int]:
    """Return the tokens that occur in the most answers, the commonest first.

    A token counts once in an answer, since serving adds it to the request's own shortlist after
    that. Among equals the lowest ids win, which in a BPE vocabulary are the commoner tokens.
    """
    answers = [sample.token_ids[sample.num_prompt_tokens :].unique() for sample in samples]
    answer_counts = torch.bincount(torch.cat(answers), minlength=vocab_size)
    return answer_counts.argsort(descending=True, stable=True)[:size].tolist()
