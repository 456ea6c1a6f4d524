// The least that a lookup and a step could cost: touching their rows, with nothing else done.
#include <cstdint>

namespace {

constexpr int kAhead = 16;

// Left as a call, it would be dropped: a compiler sees no effect in a prefetch.
[[gnu::always_inline]] inline void Prefetch(const float* row, int64_t floats) {
  for (int64_t i = 0; i < floats; i += 16) __builtin_prefetch(row + i);
}

}  // namespace

// Reads one value from each cache line of each row.
extern "C" float Read(const float* rows, int64_t floats, const int64_t* ids, int64_t count) {
  float sum = 0;
#pragma omp parallel for reduction(+ : sum) schedule(dynamic, 2048)
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) Prefetch(rows + ids[i + kAhead] * floats, floats);
    for (int64_t d = 0; d < floats; d += 16) sum += rows[ids[i] * floats + d];
  }
  return sum;
}

// Changes one value in each cache line of each row. The ids must be distinct.
extern "C" void Modify(float* rows, int64_t floats, const int64_t* ids, int64_t count) {
#pragma omp parallel for schedule(dynamic, 2048)
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) Prefetch(rows + ids[i + kAhead] * floats, floats);
    for (int64_t d = 0; d < floats; d += 16) rows[ids[i] * floats + d] += 1;
  }
}
