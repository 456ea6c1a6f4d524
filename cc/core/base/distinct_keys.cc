#include "cc/core/base/distinct_keys.h"

#include <numeric>

#include "cc/core/base/hash.h"
#include "cc/core/base/piles.h"
#include "cc/core/base/prefetch.h"

namespace mxrec {

DistinctKeys::DistinctKeys(int64_t most) : salt_(NewSalt()), keys_(Uninitialized<int64_t>(most)) {
  int64_t slots = 16;
  while (slots < 2 * most) slots *= 2;
  slots_.resize(slots);
}

void DistinctKeys::Add(const int64_t* keys, int64_t count, uint32_t* numbers) {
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

namespace {

// Writes the first position of each position's key. Equal keys fall into one pile.
void FindFirsts(const int64_t* keys, int64_t count, int pile_count, uint32_t* firsts,
                const Workers& workers) {
  const auto pile_of = [=, salt = NewSalt()](int64_t i) {
    return (Mix64(keys[i] ^ salt) >> 32) * pile_count >> 32;
  };
  const Piles piles(count, pile_count, pile_of, workers);
  workers.For(pile_count, [&](int64_t pile) {
    const uint32_t* const positions = piles.positions(pile);
    const int64_t size = piles.size(pile);
    const Buffer<int64_t> own = Uninitialized<int64_t>(size);
    const Buffer<uint32_t> numbers = Uninitialized<uint32_t>(size);
    const Buffer<uint32_t> first_of = Uninitialized<uint32_t>(size);
    for (int64_t i = 0; i < size; ++i) own[i] = keys[positions[i]];
    DistinctKeys(size).Add(own.get(), size, numbers.get());
    for (int64_t i = size; i-- > 0;) first_of[numbers[i]] = positions[i];
    for (int64_t i = 0; i < size; ++i) firsts[positions[i]] = first_of[numbers[i]];
  });
}

}  // namespace

int64_t NumberKeys(const int64_t* keys, int64_t count, uint32_t* numbers, int64_t* distinct,
                   const Workers& workers) {
  const int pile_count = Piles::CountFor(count, workers);
  if (pile_count == 1) {
    DistinctKeys all(count);
    all.Add(keys, count, numbers);
    for (int64_t n = 0; n < all.size(); ++n) distinct[n] = all[n];
    return all.size();
  }
  const Buffer<uint32_t> firsts = Uninitialized<uint32_t>(count);
  FindFirsts(keys, count, pile_count, firsts.get(), workers);
  const int64_t grain = count / pile_count + 1;
  std::vector<uint32_t> before(pile_count + 1);
  workers.ForRanges(count, grain, [&](int64_t begin, int64_t end) {
    uint32_t fresh = 0;
    for (uint32_t i = begin; i < end; ++i) fresh += firsts[i] == i;
    before[begin / grain + 1] = fresh;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  workers.ForRanges(count, grain, [&](int64_t begin, int64_t end) {
    for (uint32_t i = begin, next = before[begin / grain]; i < end; ++i) {
      if (firsts[i] == i) distinct[numbers[i] = next++] = keys[i];
    }
  });
  workers.ForRanges(before.back() < count ? count : 0, grain, [&](int64_t begin, int64_t end) {
    for (uint32_t i = begin; i < end; ++i) {
      if (firsts[i] != i) numbers[i] = numbers[firsts[i]];
    }
  });
  return before.back();
}

int64_t CountDistinct(const std::vector<int64_t>& keys) {
  DistinctKeys distinct(keys.size());
  std::vector<uint32_t> numbers(keys.size());
  distinct.Add(keys.data(), keys.size(), numbers.data());
  return distinct.size();
}

}  // namespace mxrec
