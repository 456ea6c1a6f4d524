// The types that a matrix may hold, and the type that each is summed in.
#pragma once

#include <cstdint>
#include <type_traits>

namespace mxrec {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

}  // namespace mxrec
