// The types that a matrix or a table may hold, and the type that each is summed in.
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

// How a table stores its values.
enum class RowType { kFloat32, kBFloat16, kFloat16 };
inline constexpr const char* kRowTypeNames[] = {"float32", "bfloat16", "float16"};
constexpr const char* NameOf(RowType type) { return kRowTypeNames[static_cast<int>(type)]; }

// The room that `dim` values take, in floats.
constexpr int FloatsOf(RowType type, int dim) {
  return type == RowType::kFloat32 ? dim : (dim + 1) / 2;
}

}  // namespace mxrec
