"""Drafts with a smaller model that has the target's tokenizer. Its draft KV is its own KV."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import (
    DrafterSpec,
    DraftKVWriter,
    DraftLogits,
    Proposal,
    Proposer,
    split_by_draft_position,
)
from splitflash.drafters.head import DraftHead
from splitflash.errors import SetupError
from splitflash.kernels.interface import UNLISTED_LOGIT, Caches
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.spec import ModelSpec
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig


@dataclass(frozen=True, kw_only=True)
class SmallModelSpec(DrafterSpec):
    methods = ("draft_model", "drafttarget", "draft_target")
    architectures = ()  # `describe.py` sends every model family here
    lookback = None

    model: ModelSpec

    @classmethod
    def from_config(cls, config: "DrafterConfig") -> Self:
        model = config.as_model()
        if model.architecture.delta_net_specs:
            raise SetupError(
                f"{config.checkpoint.name} is a {config.family_name}, which cannot draft for "
                "another model: its linear_attention layers could not take back a rejected draft. "
                "Use a drafter that was trained for the target, or --draft mtp."
            )
        vocab_size = model.architecture.vocab_size
        vocab = _tokenizer_vocab(model.checkpoint)
        target_vocab = _tokenizer_vocab(config.target.checkpoint)
        # LM heads are padded to round sizes. So two models may differ in `vocab_size`, but only if
        # their tokenizers show that they have the same tokens.
        if vocab and target_vocab:
            if vocab != target_vocab:
                raise config.wrong_target("its tokenizer.json has other tokens")
        elif vocab_size != config.target.architecture.vocab_size:
            raise config.wrong_target(
                f"its vocab_size is {vocab_size}, and no tokenizer.json explains that"
            )
        return cls(
            checkpoint=model.checkpoint,  # this one leaves out a multimodal model's towers
            architecture=model.architecture,
            aux_layer_ids=(),
            num_draft_tokens=4,
            model=model,
        )

    def with_window(self, window: int) -> Self:
        raise SetupError(
            f"speculative.window clashes with {self.checkpoint.name}, a separate model: each "
            "token's KV is made from that of all tokens before it. Leave speculative.window unset."
        )

    def load_kv_writer(
        self, weights: Weights, target: Transformer, max_positions: int
    ) -> DraftKVWriter:
        model = Transformer(self.model, weights, max_positions, self.cache_groups)
        return SmallModel(model, target_vocab_size=target.lm_head.vocab_size)


class SmallModel:
    """Is both the KV writer and the proposer, since writing KV takes the model's whole pass."""

    def __init__(self, model: Transformer, target_vocab_size: int) -> None:
        vocab_size = model.lm_head.vocab_size
        self.model = model
        self.head = DraftHead(model.lm_head, target_ids=None, vocab_size=vocab_size)
        self._max_token_id = vocab_size - 1
        self._num_missing_tokens = target_vocab_size - vocab_size  # negative if it has more

    def store(self, token_ids: Tensor, aux_hidden_states: list[Tensor], caches: Caches) -> None:
        self._forward(token_ids, caches)

    def load_proposer(self, weights: Weights, num_request_slots: int) -> Proposer:
        return self

    def propose(self, anchors: Tensor, caches: Caches, num_draft_tokens: int) -> Proposal:
        token_ids = anchors
        for position_caches in split_by_draft_position(caches):
            logits = self.model.logits(self._forward(token_ids, position_caches))
            if self._num_missing_tokens:  # negative padding cuts the logits to the target's size
                logits = F.pad(logits, (0, self._num_missing_tokens), value=UNLISTED_LOGIT)
            confidence = self.model.kernels.peak_probability(logits)
            token_ids = yield DraftLogits(logits[:, None], confidence)

    def _forward(self, token_ids: Tensor, caches: Caches) -> Tensor:
        # An id from the padding of the target's vocabulary may have no embedding here.
        (hidden_states,) = self.model(token_ids.clamp(max=self._max_token_id), caches)
        return hidden_states


def _tokenizer_vocab(checkpoint: Checkpoint) -> object:
    return checkpoint.json("tokenizer.json").get("model", {}).get("vocab")
