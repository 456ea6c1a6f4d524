#pragma once

#include <cstdint>
#include <string>

namespace mxrec {

// A key's first values, as a function of (seed, key) alone.
//
// A saved table holds its seed and not the values of keys that it has yet to see, so the results
// must never change.
struct Initializer {
  enum class Kind { kConstant, kUniform, kNormal, kTruncatedNormal };
  static Kind ParseKind(const std::string& name);

  // Writes offset + scale * x, where x is 0, uniform on (0, 1), standard normal, or standard
  // normal within two deviations.
  void Fill(uint64_t seed, int64_t key, int dim, float* values) const;

  Kind kind = Kind::kConstant;
  float offset = 0;
  float scale = 0;
};

}  // namespace mxrec
