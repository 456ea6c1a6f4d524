// A whole Adagrad step on many tables with one id a sample, and nothing that a product adds to it:
// no new key, no lock, no check, no framework. DIM is fixed at compile time.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

constexpr int kAhead = 16;

struct Row {
  float values[DIM], squares[DIM];
};

struct Entry {
  int64_t key;
  Row* row;  // null in a free entry
};

// Zeroed, on huge pages, and never freed.
template <class T>
T* Pages(size_t count) {
  constexpr size_t kHuge = 2 << 20;
  const size_t bytes = (count * sizeof(T) / kHuge + 1) * kHuge;
  void* const memory = aligned_alloc(kHuge, bytes);
  madvise(memory, bytes, MADV_HUGEPAGE);
  return static_cast<T*>(std::memset(memory, 0, bytes));
}

// The number of bits for twice as many places as `count`.
int BitsFor(int64_t count) { return 64 - __builtin_clzll(2 * count - 1); }

uint32_t Place(int64_t key, int bits) { return key * 0xd6e8feb86659fd93 >> (64 - bits); }

class Table {
 public:
  Table(const int64_t* keys, const float* values, int64_t count, float first_square)
      : bits_(BitsFor(count)), index_(Pages<Entry>(size_t{1} << bits_)) {
    Row* row = Pages<Row>(count);
    for (int64_t i = 0; i < count; ++i, ++row) {
      std::copy_n(values + i * DIM, DIM, row->values);
      std::fill_n(row->squares, DIM, first_square);
      EntryOf(keys[i]) = {keys[i], row};
    }
  }

  Entry& EntryOf(int64_t key) const {
    for (uint32_t at = Place(key, bits_);; at = (at + 1) & ((1u << bits_) - 1)) {
      if (index_[at].key == key || index_[at].row == nullptr) return index_[at];
    }
  }

  // Numbers the batch's distinct keys, finds only those, and copies out each sample's row.
  void Forward(const int64_t* keys, int count, float* out, int64_t stride) {
    static thread_local std::vector<uint16_t> seen_memory;
    static thread_local std::vector<int64_t> distinct_memory;
    const int bits = BitsFor(count);
    seen_memory.assign(1 << bits, 0);
    distinct_memory.resize(count + 1);
    numbers_.resize(count);
    uint16_t *const seen = seen_memory.data(), *const numbers = numbers_.data();
    int64_t* const distinct = distinct_memory.data();
    int found = 0;
    for (int i = 0; i < count; ++i) {
      uint32_t at = Place(keys[i], bits);
      while (seen[at] != 0 && distinct[seen[at]] != keys[i]) at = (at + 1) & ((1u << bits) - 1);
      if (seen[at] == 0) {
        distinct[seen[at] = ++found] = keys[i];
        __builtin_prefetch(index_ + Place(keys[i], bits_), 0, 2);
      }
      numbers[i] = seen[at] - 1;
    }
    rows_.resize(found);
    Row** const rows = rows_.data();
    for (int n = 0; n < found; ++n)
      __builtin_prefetch(rows[n] = EntryOf(distinct[n + 1]).row, 0, 2);
    for (int i = 0; i < count; ++i) {
      __builtin_prefetch(out + (i + kAhead) * stride, 1);
      std::memcpy(out + i * stride, rows[numbers[i]]->values, sizeof(Row::values));
    }
  }

  // Sums the gradient by those numbers, and updates each row once.
  void Backward(const float* upstream, int64_t stride, float rate) const {
    const int count = numbers_.size(), found = rows_.size();
    static thread_local float* const memory = Pages<float>((1 << 16) * DIM);
    float* const sums = memory;
    const uint16_t* const numbers = numbers_.data();
    Row* const* const rows = rows_.data();
    std::fill_n(sums, found * DIM, 0);
    for (int i = 0; i < count; ++i) {
      __builtin_prefetch(upstream + (i + kAhead) * stride);
      float* const sum = sums + numbers[i] * DIM;
#pragma omp simd
      for (int d = 0; d < DIM; ++d) sum[d] += upstream[i * stride + d];
    }
    for (int n = 0; n < found; ++n) {
      const Row* const later = rows[std::min(n + 2 * kAhead, found - 1)];
      __builtin_prefetch(later->values, 0, 2);
      __builtin_prefetch(later->squares, 0, 2);
      Row& row = *rows[n];
#pragma omp simd
      for (int d = 0; d < DIM; ++d) {
        const float g = sums[n * DIM + d];
        row.squares[d] += g * g;
        row.values[d] -= rate * g / std::sqrt(row.squares[d] + 1e-7f);
      }
    }
  }

 private:
  int bits_;
  Entry* index_;
  std::vector<uint16_t> numbers_;
  std::vector<Row*> rows_;
};

std::vector<Table> tables;

}  // namespace

extern "C" void AddTable(const int64_t* keys, const float* values, int64_t count,
                         float first_square) {
  tables.emplace_back(keys, values, count, first_square);
}

// `keys` is [tables, samples], with fewer than 65,536 samples. The other two are
// [samples, tables * DIM].
extern "C" void Step(const int64_t* keys, int samples, float* out, const float* upstream,
                     float rate) {
  const int count = tables.size();
#pragma omp parallel for schedule(dynamic)
  for (int t = 0; t < count; ++t) {
    tables[t].Forward(keys + t * samples, samples, out + t * DIM, count * DIM);
  }
#pragma omp parallel for schedule(dynamic)
  for (int t = 0; t < count; ++t) tables[t].Backward(upstream + t * DIM, count * DIM, rate);
}

extern "C" void ReadLastTable(const int64_t* keys, int count, float* out) {
  for (int i = 0; i < count; ++i) {
    std::copy_n(tables.back().EntryOf(keys[i]).row->values, DIM, out + i * DIM);
  }
}
