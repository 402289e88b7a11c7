// Top-k and top-p without a sort.
//
// Both ask for the highest score such that it and those above it weigh enough: for top-k each
// score weighs 1, and for top-p its probability. Bisection finds that score.
#pragma once

#include "parallel.h"

namespace splitflash {
namespace {

// Holds the weighted scores that may be kept, in scratch memory, padded with -inf to whole vectors.
class Candidates {
 public:
  static Index scratch_floats(Index vocab_size) {
    return 2 * (round_up(vocab_size, LANES) + LANES);
  }

  Candidates(float* scratch, Index vocab_size)
      : scores_(scratch), weights_(scratch + scratch_floats(vocab_size) / 2) {}

  // Takes the scores from `floor` up, each with a weight of 1, and returns their number.
  float gather(const float* row, Index vocab_size, float floor) {
    Vec lows = splat(INFINITE), highs = splat(-INFINITE);
    Ints taken = {};
    Index size = 0;
    for (Index i = 0; i < vocab_size; i += LANES) {
      const Vec scores = load_scores(row + i, vocab_size - i);
      const Ints wanted = scores >= floor;
      if (!any(wanted)) continue;
      store(scores_ + size, wanted ? scores : splat(-INFINITE));
      store(weights_ + size, wanted ? splat(1) : Vec{});
      size += LANES;
      taken -= wanted;
      lows = min(wanted ? scores : splat(INFINITE), lows);
      highs = max(scores, highs);
    }
    size_ = size, low_ = min_of(lows), high_ = max_of(highs);
    return sum_of(__builtin_convertvector(taken, Vec));
  }

  // Weighs each score by its exponential, and returns the total.
  float exponentiate() {
    const Vec peak = splat(high_);
    Vec totals = {};
    for (Index i = 0, size = size_; i < size; i += LANES) {
      const Vec weights = exp2((load(scores_ + i) - peak) * LOG2_E);
      store(weights_ + i, weights);
      totals += weights;
    }
    return sum_of(totals);
  }

  // Returns the highest score such that the weights from it up reach `needed`, or else the lowest
  // score. This uses the candidates up.
  float threshold(float needed) {
    float from_low = size_, above_high = 0;  // how many candidates lie there, at most
    while (low_ < high_) {
      const float middle = low_ / 2 + high_ / 2;
      const Split split = split_at(middle > low_ ? middle : high_);
      if (split.weight >= needed) low_ = split.next_up, from_low = split.count;
      else high_ = split.next_down, above_high = split.count;
      if ((from_low - above_high) * 32 < size_) {
        needed -= drop_outsiders();
        from_low = size_, above_high = 0;
      }
    }
    return high_;
  }

 private:
  struct Split {
    float weight, count;       // of the scores from the pivot up
    float next_up, next_down;  // the lowest of those, and the highest of the others
  };

  Split split_at(float pivot) const {
    Vec weights = {}, ups = splat(INFINITE), downs = splat(-INFINITE);
    Ints counts = {};
    for (Index i = 0; i < size_; i += LANES) {
      const Vec scores = load(scores_ + i);
      const Ints up = scores >= pivot;
      weights += (Vec)(up & read<Ints>(weights_ + i));
      counts -= up;
      ups = min(up ? scores : splat(INFINITE), ups);
      downs = max(up ? splat(-INFINITE) : scores, downs);
    }
    const float count = sum_of(__builtin_convertvector(counts, Vec));
    return {sum_of(weights), count, min_of(ups), max_of(downs)};
  }

  // Keeps the scores from low_ to high_, and returns the weight of those above.
  float drop_outsiders() {
    const float low = low_, high = high_;
    Vec above = {};
    Index kept = 0;
    for (Index i = 0; i < size_; i += LANES) {
      const Vec scores = load(scores_ + i);
      above += (Vec)((scores > high) & read<Ints>(weights_ + i));
      const Ints inside = (scores >= low) & (scores <= high);
      if (!any(inside)) continue;
      for (int lane = 0; lane < LANES; ++lane) {
        scores_[kept] = scores_[i + lane];
        weights_[kept] = weights_[i + lane];
        kept -= inside[lane];
      }
    }
    store(scores_ + kept, splat(-INFINITE));
    size_ = round_up(kept, LANES);
    return sum_of(above);
  }

  float *const scores_, *const weights_;
  Index size_ = 0;
  float low_ = 0, high_ = 0;  // scores between which the threshold lies
};

void apply_top_k_top_p(const TopKTopP& op, Pool& pool) {
  const Index vocab_size = op.vocab_size, floats = Candidates::scratch_floats(vocab_size);
  float* scratch = static_cast<float*>(pool.scratch(pool.threads() * floats * sizeof(float)));
  parallel(pool, op.rows, [&](Index row, int thread) {
    const bool by_count = op.top_k[row] > 0 && op.top_k[row] < vocab_size;
    const bool by_mass = op.top_p[row] < 1;
    if (!by_count && !by_mass) return;
    float* scores = op.scores + row * vocab_size;
    Candidates candidates(scratch + thread * floats, vocab_size);
    float floor = -__FLT_MAX__;
    if (by_count && candidates.gather(scores, vocab_size, floor) > op.top_k[row])
      floor = candidates.threshold(op.top_k[row]);
    if (by_mass && candidates.gather(scores, vocab_size, floor) > 0)
      floor = candidates.threshold(op.top_p[row] * candidates.exponentiate());
    for (Index i = 0; i < vocab_size; i += LANES) {
      const Vec x = load(scores + i, vocab_size - i);
      store(scores + i, x < floor ? splat(-INFINITE) : x, vocab_size - i);
    }
  });
}

}  // namespace
}  // namespace splitflash
