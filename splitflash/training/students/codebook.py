"""A codebook gives each token a short learned vector. DFlash 2 and DSpark each have two of them."""

from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.training.students.layers import make_linear, rms_normalize
from splitflash.training.students.whitening import embedding_whitening_matrix
from splitflash.training.teacher import Teacher

# The product of two codebooks is a bias for the logits. One starts small, and so does the bias.
SMALL_INIT_GAIN = 0.05


class Codebook(nn.Module):
    """This codebook is learned as a linear map of the teacher's whitened embedding.

    A checkpoint stores a table with a row for each token. Learning that table directly would leave
    the rows of all tokens that the corpus lacks at their random start.
    """

    whitening: Tensor  # [hidden_size, hidden_size]

    def __init__(self, teacher: Teacher, rank: int, gain: float = 1.0) -> None:
        super().__init__()
        self._teacher = teacher
        self.weight = make_linear(teacher.hidden_size, rank, gain).weight
        self.register_buffer("whitening", embedding_whitening_matrix(teacher))

    def forward(self, token_ids: Tensor) -> Tensor:
        """Return the tokens' vectors, as `[num_tokens, rank]`."""
        return self._project(self._teacher.embedding[token_ids])

    def export_table(self) -> Tensor:
        """Return every token's vector, as `[vocab_size, rank]`."""
        return self._project(self._teacher.embedding)

    def _project(self, embeddings: Tensor) -> Tensor:
        return F.linear(rms_normalize(embeddings), self.weight @ self.whitening)
