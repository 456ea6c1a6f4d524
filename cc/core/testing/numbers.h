#pragma once

#include <cstdint>
#include <vector>

namespace mxrec::testing {

using Floats = std::vector<float>;
using Ints = std::vector<int64_t>;

// Numbers of either precision. Converting a float to a double is exact, so it hides no difference.
struct Numbers : std::vector<double> {
  using vector::vector;
  template <class T>
  Numbers(const std::vector<T>& values) : vector(values.begin(), values.end()) {}
};

}  // namespace mxrec::testing
