// How much each key of a bounded table is used. Its *score* says so, and the lowest leave first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace mxrec {

// Saved tables hold these numbers.
enum class WhenFull { kError = 0, kLru = 1, kLfu = 2 };
inline constexpr const char* kWhenFullNames[] = {"error", "lru", "lfu"};

// No key has this score. A row has it from its creation until its call commits.
inline constexpr int64_t kUnscored = std::numeric_limits<int64_t>::max();

// Gives out scores. A key's score never falls, and 0 is that of a key that was never used.
//
// Under LRU, a score is the number of the last step or assignment that named the key.
//
// Under LFU, all counts are halved at intervals. No row is written for that, as a score is its
// count times 2^halvings: a float's bits, with more for the exponent. Its lowest bits say how far
// into its interval the key was last used, and decide between equal counts.
struct UsageClock {
  static constexpr int64_t kLeastStepsToHalve = 16;
  static constexpr float kMostCount = 0x1p24f;

  // `period` is how many ids it takes to halve the counts. An assignment has no `step_ids`.
  void Advance(int64_t period, int64_t step_ids) {
    if (policy == WhenFull::kLfu && step_ids > 0) {
      if (ids >= period && steps >= kLeastStepsToHalve) ++now, ids = steps = 0;
      ids += step_ids, ++steps;
    }
    now += policy == WhenFull::kLru;
  }

  // What Used needs to know of `period`.
  int64_t Phase(int64_t period) const {
    return std::min<double>((1 << kPhaseBits) - 1, 1.0 * ids / period * (1 << kPhaseBits));
  }
  int64_t Used(int64_t score, uint32_t occurrences, int64_t phase) const {
    if (policy == WhenFull::kLru) return now;
    const float count = std::min(Count(score) + occurrences, kMostCount);
    return (__builtin_bit_cast(int32_t, count) + (now << kMantissaBits)) << kPhaseBits | phase;
  }
  // A score as users see it.
  double Usage(int64_t score) const {
    return policy == WhenFull::kLru ? static_cast<double>(score) : Count(score);
  }

  bool IsSound() const {
    const int64_t most = int64_t{1} << 62;
    return std::min({now, ids, steps}) >= 0 && std::max(ids, steps) <= most &&
           now <= (policy == WhenFull::kLfu ? most >> (kMantissaBits + kPhaseBits) : most);
  }

  WhenFull policy = WhenFull::kError;
  int64_t now = 0;             // under LRU the calls so far, and under LFU the halvings
  int64_t ids = 0, steps = 0;  // since the last halving

 private:
  static constexpr int kMantissaBits = 23, kPhaseBits = 8;

  float Count(int64_t score) const {
    const int64_t bits = (score >> kPhaseBits) - (now << kMantissaBits);
    const int32_t most = __builtin_bit_cast(int32_t, kMostCount);
    return __builtin_bit_cast(
        float, static_cast<int32_t>(bits < 1 << kMantissaBits ? 0 : std::min<int64_t>(bits, most)));
  }
};

}  // namespace mxrec
