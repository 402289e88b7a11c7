"""A smaller model with the same tokenizer. Its draft KV is its own KV for the same tokens."""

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
    row_by_row,
)
from splitflash.drafters.head import DraftHead
from splitflash.errors import SetupError
from splitflash.kernels.base import UNLISTED, Caches
from splitflash.models.cache_groups import (
    DRAFT_KV,
)
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.spec import ModelSpec
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig


@dataclass(frozen=True)
class SmallModelSpec(DrafterSpec):
    methods = ("draft_model", "drafttarget", "draft_target")
    architectures = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
    lookback = None

    model: ModelSpec

    @classmethod
    def describe(cls, config: "DrafterConfig") -> Self:
        model = config.whole_model()
        ours, theirs = (_tokens(spec.checkpoint) for spec in (model, config.target))
        # Heads are padded to round sizes, so only the tokenizers can tell that two sizes agree.
        if ours and theirs:
            if ours != theirs:
                raise config.misfit("its tokenizer.json has other tokens")
        elif (size := model.architecture.vocab_size) != config.target.architecture.vocab_size:
            raise config.misfit(f"its vocab_size is {size}, and no tokenizer.json explains that")
        return cls(config.checkpoint, model.architecture, (), 4, None, model)

    def with_window(self, window: int) -> Self:
        raise SetupError(
            f"speculative.window clashes with {self.checkpoint.name}, a separate model: each row "
            "of its KV is made from all the rows before it. Leave speculative.window unset."
        )

    def load(self, weights: Weights, target: Transformer, positions: int) -> DraftKVWriter:
        return SmallModel(
            Transformer(self.model, weights, positions, self.cache_groups), target.head.size
        )


class SmallModel:
    def __init__(self, model: Transformer, vocab_size: int) -> None:
        self.model, self.vocab_size = model, vocab_size
        self.head = DraftHead(model.head, None, model.head.size)

    def store(
        self,
        tokens: Tensor,
        aux_hidden_states: list[Tensor],
        caches: Caches,
    ) -> None:
        self._states(tokens, caches)

    def load_proposer(self, weights: Weights, slots: int) -> Proposer:
        return self

    def propose(self, anchors: Tensor, caches: Caches, width: int) -> Proposal:
        tokens, missing = anchors, self.vocab_size - self.model.head.size
        for row in row_by_row(caches):
            scores = self.head.scores(
                self._states(tokens, row), caches[DRAFT_KV].metadata.request_slots
            )[:, None]
            logits = F.pad(scores, (0, missing), value=UNLISTED) if missing else scores
            tokens = yield DraftLogits(logits, self.model.kernels.peak_probability(logits[:, 0]))

    def _states(self, tokens: Tensor, caches: Caches) -> Tensor:
        return self.model(tokens.clamp(max=self.model.embedding.size - 1), caches)[0]


def _tokens(checkpoint: Checkpoint) -> object:
    return checkpoint.json("tokenizer.json").get("model", {}).get("vocab")
