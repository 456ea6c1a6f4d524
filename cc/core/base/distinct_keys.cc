#include "cc/core/base/distinct_keys.h"

#include "cc/core/base/hash.h"
#include "cc/core/base/prefetch.h"

namespace mxrec {

DistinctKeys::DistinctKeys(int64_t most) : salt_(NewSalt()), keys_(Uninitialized<int64_t>(most)) {
  int64_t slots = 16;
  while (slots < 2 * most) slots *= 2;
  slots_.resize(slots);
}

template <class Key>
void DistinctKeys::Add(const Key* keys, int64_t count, uint32_t* numbers) {
  const uint32_t mask = slots_.size() - 1;
  uint32_t* const slots = slots_.data();
  int64_t* const known = keys_.get();
  uint32_t size = size_;
  for (int64_t i = 0; i < count; ++i) numbers[i] = Mix64(keys[i] ^ salt_) & mask;
  for (int64_t i = 0; i < count; ++i) {
    if (i + 16 < count) PrefetchLine(slots + numbers[i + 16]);
    // The key is written as if it were new, so that only a collision takes a branch.
    const int64_t key = known[size] = keys[i];
    for (uint32_t slot = numbers[i];; slot = (slot + 1) & mask) {
      const bool is_new = slots[slot] == 0;
      const uint32_t number = slots[slot] - 1 + ((size + 1) & -uint32_t{is_new});
      if (known[number] != key) continue;
      slots[slot] = number + 1;
      numbers[i] = number;
      size += is_new;
      break;
    }
  }
  size_ = size;
}

template void DistinctKeys::Add(const int64_t*, int64_t, uint32_t*);
template void DistinctKeys::Add(const uint32_t*, int64_t, uint32_t*);

int64_t CountDistinct(const std::vector<int64_t>& keys) {
  DistinctKeys distinct(keys.size());
  std::vector<uint32_t> numbers(keys.size());
  distinct.Add(keys.data(), keys.size(), numbers.data());
  return distinct.size();
}

}  // namespace mxrec
