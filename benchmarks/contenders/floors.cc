// The least that a lookup and a step could cost: touching their rows, with nothing else done.
//
// FLOATS, the width of a row, is fixed at compile time: every instruction spent on a row keeps
// fewer cache misses in flight. `ids` has AHEAD more entries than `count`, to be prefetched only.
#include <cstdint>

namespace {

constexpr int kLine = 16;

// Into the second level, which is the faster way. Left as a call, it would be dropped: a compiler
// sees no effect in a prefetch.
[[gnu::always_inline]] inline void Prefetch(const uint32_t* row) {
  for (int d = 0; d < FLOATS; d += kLine) __builtin_prefetch(row + d, 0, 2);
}

}  // namespace

// Reads one value from each cache line of each row.
extern "C" uint32_t Read(const uint32_t* rows, const int64_t* ids, int64_t count) {
  uint32_t sum = 0;
#pragma omp parallel for reduction(+ : sum) schedule(static)
  for (int64_t i = 0; i < count; ++i) {
    Prefetch(rows + ids[i + AHEAD] * FLOATS);
    for (int d = 0; d < FLOATS; d += kLine) sum += rows[ids[i] * FLOATS + d];
  }
  return sum;
}

// Changes one value in each cache line of each row. The ids must be distinct.
extern "C" void Modify(uint32_t* rows, const int64_t* ids, int64_t count) {
#pragma omp parallel for schedule(static)
  for (int64_t i = 0; i < count; ++i) {
    Prefetch(rows + ids[i + AHEAD] * FLOATS);
    for (int d = 0; d < FLOATS; d += kLine) rows[ids[i] * FLOATS + d] += 1;
  }
}
