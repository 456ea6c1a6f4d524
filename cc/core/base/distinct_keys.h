#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cc/core/base/buffer.h"
#include "cc/core/base/workers.h"

namespace mxrec {

// Numbers the distinct keys of one call 0, 1, 2... in the order first seen.
class DistinctKeys {
 public:
  // At most `most` keys may be added, repeats included.
  explicit DistinctKeys(int64_t most);

  // Writes each key's number.
  void Add(const int64_t* keys, int64_t count, uint32_t* numbers);

  int64_t size() const { return size_; }
  int64_t operator[](int64_t number) const { return keys_[number]; }

 private:
  const uint64_t salt_;
  std::vector<uint32_t> slots_;  // a number plus one, or 0
  const Buffer<int64_t> keys_;
  int64_t size_ = 0;
};

// The same numbers, on many threads. Writes each distinct key too, and returns how many there are.
int64_t NumberKeys(const int64_t* keys, int64_t count, uint32_t* numbers, int64_t* distinct,
                   const Workers& workers);

int64_t CountDistinct(const std::vector<int64_t>& keys);

}  // namespace mxrec
