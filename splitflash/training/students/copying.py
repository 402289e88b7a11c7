"""Gives a new EAGLE-3 layer the circuit that continues a phrase as it went on before.

Much of what a drafter gets right is repeated text, and gradients would spend most of a short run
on finding out how. Every weight here is only a start, and is trained like the others.

The values are slices of each row's token. Each KV head has two queries:

- One finds its own row, by the dimensions that RoPE turns fast. That is the token's only way into
  the residual stream.
- The other finds, by those that RoPE all but leaves alone, the rows that followed this token after
  a similar context. It writes their tokens towards the head. Failing that it finds its own row
  too, and the two cancel.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.training.minibatch import Minibatch
from splitflash.training.students.parts import Attention, Fuse, unit, whitening
from splitflash.training.teacher import Teacher

_SHARPNESS = 2.0  # of attention, at 128 dimensions
_DOUBT = 2.3  # lets a row's own key beat one that matches the token, but not its context
_COPY_GAIN, _OWN_GAIN = 0.7, 0.5


@torch.no_grad()
def wire_copying(
    fc: Fuse, attention: Attention, teacher: Teacher, typical: Minibatch, taps: Tensor
) -> None:
    """`taps` are those of `typical`: the embedding, then a middle layer, then any others."""
    hidden, _, _, num_kv_heads, dim, _ = attention.shape
    part, known = dim // 4, teacher.counts > 0
    words = F.linear(unit(teacher.embedding[known]), fc.whitenings[0])
    head = teacher.head[known] - teacher.head[known].mean(dim=0)

    def rotation() -> Tensor:
        return torch.linalg.qr(torch.randn(hidden, hidden)).Q

    # The fused state carries three things, in the directions that the head heeds least: a
    # signature of its token, and a code each for the context that ends there and one before.
    room = min(part, hidden // 16)
    places = torch.linalg.eigh(head.T @ head).eigenvectors.T[: 4 * room]
    token_place, now_place, before_place = places.split([2 * room, room, room])
    signature = rotation()[: 2 * room]
    whitened = torch.einsum("rtc,tdc->rtd", taps[:, :2], fc.whitenings[:2])
    now, before = _context_codes(whitened, typical, room)
    fc.weight -= places.T @ places @ fc.weight * 0.9
    fuse = fc.weight.mul_(0.5).view(hidden, -1, hidden)
    fuse[:, 0] += token_place.T @ signature
    fuse[:, :2] += (now_place.T @ now).view(hidden, 2, hidden)
    fuse[:, 1] += before_place.T @ before

    # RoPE pairs dimension i with i + dim / 2, and turns the first pairs fastest.
    by_speed = (torch.arange(dim) % (dim // 2)).argsort(stable=True)
    fast, by_token, by_context = by_speed[:part], by_speed[-3 * room : -room], by_speed[-room:]
    q = attention.q_proj.weight.mul_(0.1).view(num_kv_heads, 2, dim, 2, hidden)
    k = attention.k_proj.weight.mul_(0.1).view(num_kv_heads, dim, 2, hidden)
    own = rotation()[: num_kv_heads * part].view(num_kv_heads, part, hidden)
    q[:, 0, fast, 0] += own
    q[:, 1, fast, 0] += _DOUBT * own
    k[:, fast, 0] += own
    q[:, 1, by_token, 0] += signature
    k[:, by_token, 1] += token_place
    q[:, 1, by_context, 1] += now_place
    k[:, by_context, 1] += before_place
    for normed in (q, k):  # their size changes no result, and steps disturb a larger one less
        normed *= 2
    attention.q_norm.weight.fill_(_SHARPNESS * (128 / dim) ** 0.5)

    slices = rotation()[: num_kv_heads * dim]
    attention.v_proj.weight.mul_(0.1).view(-1, 2, hidden)[:, 0] += slices
    out = attention.o_proj.weight.view(hidden, num_kv_heads, 2, dim)
    # The next draft looks for this token, as the first did for the one in the fused state.
    to_next = now_place.T @ now[:, :hidden] + _OWN_GAIN * rotation()
    out[:, :, 0] += (to_next @ slices.T).view(hidden, num_kv_heads, dim)
    # By least squares, from a token to the state that sets it most apart in the logits.
    balance = whitening(head)
    to_head = torch.linalg.solve(
        words.T @ words + torch.eye(hidden), words.T @ unit(head @ balance.T @ balance)
    )
    copied = _COPY_GAIN * (slices @ to_head).T.reshape(hidden, num_kv_heads, dim)
    out[:, :, 1] += copied
    out[:, :, 0] -= copied


def _context_codes(taps: Tensor, batch: Minibatch, width: int) -> tuple[Tensor, Tensor]:
    """Two maps that agree as far as can be: one of a row's taps, one of the next row's middle tap.

    They are the canonical correlations, without what a whole sample has in common.
    """
    rows = (batch.offsets > 1).nonzero()[:, 0]
    owners, sides, whitenings = batch.owners[rows], [], []
    sizes = torch.bincount(owners, minlength=len(batch.lengths)).clamp(min=1)[:, None]
    for x in (taps[rows - 1].flatten(1), taps[rows, 1]):
        whitenings.append(whitening(x))
        means = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, owners, x) / sizes
        sides.append(F.linear(x - means[owners], whitenings[-1]))
    left, _, right = torch.linalg.svd(sides[0].T @ sides[1], full_matrices=False)
    return left.T[:width] @ whitenings[0], right[:width] @ whitenings[1]
