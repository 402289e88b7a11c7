// Multiplies random integer matrices in all three ways, where Python cannot load the extension.
// It prints how many nonzero results it compared, or exits with 1 at the first that differs.
#include <cstdio>
#include <random>
#include <vector>

#include "linear.h"

using namespace splitflash;

int main() {
  static_assert(HAS_DOT_INSTRUCTION);
  constexpr Index ROWS = 7, INPUTS = 96, OUTPUTS = 64, GROUP = 32;
  std::mt19937 random;
  // Any bytes are valid codes, so no layout has to be written.
  std::vector<std::uint8_t> codes(OUTPUTS * INPUTS), zero_points(OUTPUTS * INPUTS / GROUP);
  std::vector<float> scales(zero_points.size()), factors(OUTPUTS, 1), x(ROWS * INPUTS);
  for (auto& code : codes) code = random();
  for (auto& zero_point : zero_points) zero_point = random() % 16;
  for (auto& scale : scales) scale = 1 + random() % 2;
  // These inputs round exactly, and no sum is too large for a float.
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = i % GROUP ? int(random() % 255) - 127 : 127;

  Pool pool(1);
  Index num_compared = 0;
  for (const auto [format, has_zero_points] : {std::pair{INT8, false}, {INT4, false}, {INT4, true}}) {
    Matrix matrix = {codes.data(), nullptr, INPUTS, OUTPUTS};
    matrix.format = format;
    matrix.factors = factors.data();
    matrix.group_scales = scales.data();
    matrix.group = GROUP;
    matrix.zero_points = has_zero_points ? zero_points.data() : nullptr;
    std::vector<float> results[3];
    for (const Arithmetic arithmetic : {FLOATS, INTEGERS, INTEGERS_BY_DOT_INSTRUCTION}) {
      matrix.arithmetic = arithmetic;
      results[arithmetic].resize(ROWS * OUTPUTS);
      linear<float>({matrix, {}, x.data(), nullptr, ROWS, results[arithmetic].data(), true}, pool);
      if (results[arithmetic] != results[FLOATS]) return 1;
    }
    for (const float result : results[FLOATS]) num_compared += result != 0;
  }
  std::printf("%ld\n", static_cast<long>(num_compared));
}
