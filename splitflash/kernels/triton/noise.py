"""The noise of `kernels.noise`, inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _keys(seed: tl.tensor, counter: tl.tensor) -> tl.tuple:
    word = counter.to(tl.uint32)
    first = _mix(seed.to(tl.uint32) ^ _mix(word + 0x9E3779B9))
    return first, _mix((seed >> 32).to(tl.uint32) + first + word)


@triton.jit
def _unit(bits: tl.tensor) -> tl.tensor:
    return tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


@triton.jit
def uniform(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    _, second = _keys(seed, counter)
    return _unit(second)


@triton.jit
def gumbel(seed: tl.tensor, counter: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first, second = _keys(seed, counter)
    u = _unit(_mix(_mix(tokens.to(tl.uint32) + first) + second))
    # Triton has no log1p of its own. Near 0, where the winners are, 1 - u would lose u's digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))
