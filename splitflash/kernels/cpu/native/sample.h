// Sampling is an argmax, with or without the Gumbel noise that noise.py defines.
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

  // Returns the uniform values of LANES tokens, from `token` on.
  INLINE Vec uniforms(Index token) const {
    const Words tokens = (Words)LANE_NUMBERS + static_cast<std::uint32_t>(token + first_);
    const Ints bits = (Ints)(mix(mix(tokens) + second_) >> 1);
    return min((__builtin_convertvector(bits, Vec) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
  }

  static float gumbel(float uniform) { return -__builtin_logf(-__builtin_log1pf(-uniform)); }

  // Returns a cheap bound above gumbel(u), which is below -log(u). A float's bits, read as a
  // number, are below its scaled and biased logarithm. The 0.01 covers rounding.
  static INLINE Vec upper_bound(Vec uniforms) {
    const Vec bits = __builtin_convertvector((Ints)uniforms, Vec);
    return madd(bits, splat(-0x1p-23f / LOG2_E), splat(127 / LOG2_E + 0.01f));
  }

 private:
  std::uint32_t first_, second_;
};

// Returns the index of the first highest score. NaN never wins, and 0 stands in if nothing does.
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

// Takes logarithms only for the few tokens whose upper bound reaches the best so far.
Index noisy_argmax(const float* scores, Index count, Noise noise) {
  Index best = argmax(scores, count);
  float peak = scores[best] + Noise::gumbel(noise.uniforms(best)[0]);
  if (!(peak > -INFINITE)) return best;
  for (Index i = 0; i < count; i += LANES) {
    const Vec uniforms = noise.uniforms(i);
    const Ints may_win = load_scores(scores + i, count - i) + Noise::upper_bound(uniforms) >= peak;
    if (!any(may_win)) continue;
    for (int lane = 0; lane < LANES; ++lane) {
      if (!may_win[lane]) continue;
      const float value = scores[i + lane] + Noise::gumbel(uniforms[lane]);
      if (value > peak || (value == peak && i + lane < best)) peak = value, best = i + lane;
    }
  }
  return best;
}

void sample(const Sample& op, Pool& pool) {
  parallel(pool, op.num_seqs * op.num_positions, [&](Index row, int) {
    const Index seq = row / op.num_positions;
    const Index draft_position = op.first_draft_position + row % op.num_positions;
    const float* scores = op.scores + row * op.vocab_size;
    const Noise noise(op.seeds[seq], op.counters[seq] + draft_position * NOISE_STREAMS);
    op.out[row] =
        op.noisy[seq] ? noisy_argmax(scores, op.vocab_size, noise) : argmax(scores, op.vocab_size);
  });
}

}  // namespace
}  // namespace splitflash
