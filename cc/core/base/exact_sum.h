#pragma once

#include <cmath>
#include <cstdint>

namespace mxrec {

// A sum of up to 2^39 floats, none negative, that is the same in whichever order they are added.
// It keeps one integer for each exponent, so no addition rounds.
class ExactSum {
 public:
  [[gnu::always_inline]] void Add(float term) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, term), exponent = bits >> 23 & kNotFinite;
    mantissas_[exponent] += (bits & 0x7fffff) | (exponent != 0) << 23;
  }
  void Add(const ExactSum& other) {
    for (int e = 0; e <= kNotFinite; ++e) mantissas_[e] += other.mantissas_[e];
  }

  // Infinite if any term was not finite.
  double value() const {
    if (mantissas_[kNotFinite] != 0) return INFINITY;
    double total = std::ldexp(mantissas_[0], -149);
    for (int e = 1; e < kNotFinite; ++e) total += std::ldexp(mantissas_[e], e - 150);
    return total;
  }

 private:
  static constexpr int kNotFinite = 255;
  int64_t mantissas_[kNotFinite + 1] = {};
};

}  // namespace mxrec
