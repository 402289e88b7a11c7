"""The counter-based noise that `splitflash.kernels.noise` defines, for use inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Apply MurmurHash3's finalizer to uint32 values."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _hash_keys(seed: tl.tensor, counter: tl.tensor) -> tl.tuple:
    """Hash a 64-bit seed and a counter into two 32-bit keys."""
    counter_bits = counter.to(tl.uint32)
    first_key = _mix(seed.to(tl.uint32) ^ _mix(counter_bits + 0x9E3779B9))
    second_key = _mix((seed >> 32).to(tl.uint32) + first_key + counter_bits)
    return first_key, second_key


@triton.jit
def _to_unit_interval(bits: tl.tensor) -> tl.tensor:
    """Turn the top 31 of 32 bits into a float32 that lies strictly between 0 and 1."""
    return tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


@triton.jit
def uniform(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Return one value in (0, 1)."""
    _, second_key = _hash_keys(seed, counter)
    return _to_unit_interval(second_key)


@triton.jit
def gumbel(seed: tl.tensor, counter: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """Return standard Gumbel noise for each of the tokens."""
    first_key, second_key = _hash_keys(seed, counter)
    u = _to_unit_interval(_mix(_mix(token_ids.to(tl.uint32) + first_key) + second_key))
    # Triton has no log1p, and 1 - u would lose the digits of a small u. The tokens that win have a
    # small u, so there -log(1 - u) is taken from its series.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))
