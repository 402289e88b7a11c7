// Argmax, with or without the Gumbel noise of noise.py.
#pragma once

#include "parallel.h"

namespace splitflash {
namespace {

constexpr Index NOISE_STREAMS = 3;

// MurmurHash3's finalizer, for a word or a vector of them.
template <class W>
INLINE W mix(W x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

class Noise {
 public:
  Noise(std::uint64_t seed, std::uint32_t counter)
      : first_(mix<std::uint32_t>(seed ^ mix(counter + 0x9e3779b9u))),
        second_(mix<std::uint32_t>((seed >> 32) + first_ + counter)) {}

  // The uniform values of LANES tokens, from `token` on.
  INLINE Vec units(Index token) const {
    const Words tokens = (Words)LANE_NUMBERS + static_cast<std::uint32_t>(token + first_);
    const Ints bits = (Ints)(mix(mix(tokens) + second_) >> 1);
    return min((__builtin_convertvector(bits, Vec) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
  }

  static float gumbel(float unit) { return -__builtin_logf(-__builtin_log1pf(-unit)); }

  // Above gumbel(unit), which is below -log(unit). A float's bits, read as a number, are below
  // its scaled and biased logarithm. The 0.01 covers rounding.
  static INLINE Vec ceiling(Vec units) {
    const Vec bits = __builtin_convertvector((Ints)units, Vec);
    return madd(bits, splat(-0x1p-23f / LOG2_E), splat(127 / LOG2_E + 0.01f));
  }

 private:
  std::uint32_t first_, second_;
};

// The first of the highest scores. NaN never wins, and 0 stands in if nothing does.
Index argmax(const float* scores, Index count) {
  Index best = 0;
  float peak = -INFINITE;
  for (Index i = 0; i < count; i += LANES) {
    if (!any(load_scores(scores + i, count - i) > peak)) continue;
    for (Index token = i; token < min(i + LANES, count); ++token)
      if (scores[token] > peak) peak = scores[best = token];
  }
  return best;
}

// Takes logarithms only for the few tokens whose ceiling reaches the best so far.
Index noisy_argmax(const float* scores, Index count, Noise noise) {
  Index best = argmax(scores, count);
  float peak = scores[best] + Noise::gumbel(noise.units(best)[0]);
  if (!(peak > -INFINITE)) return best;
  for (Index i = 0; i < count; i += LANES) {
    const Vec units = noise.units(i);
    const Ints hopeful = load_scores(scores + i, count - i) + Noise::ceiling(units) >= peak;
    if (!any(hopeful)) continue;
    for (int lane = 0; lane < LANES; ++lane) {
      if (!hopeful[lane]) continue;
      const float value = scores[i + lane] + Noise::gumbel(units[lane]);
      if (value > peak || (value == peak && i + lane < best)) peak = value, best = i + lane;
    }
  }
  return best;
}

void draw(const Draw& op, Pool& pool) {
  parallel(pool, op.sequences * op.width, [&](Index row, int) {
    const Index s = row / op.width, slot = op.first_slot + row % op.width;
    const float* scores = op.scores + row * op.vocab_size;
    const Noise noise(op.seeds[s], op.counters[s] + slot * NOISE_STREAMS);
    op.out[row] =
        op.noisy[s] ? noisy_argmax(scores, op.vocab_size, noise) : argmax(scores, op.vocab_size);
  });
}

}  // namespace
}  // namespace splitflash
