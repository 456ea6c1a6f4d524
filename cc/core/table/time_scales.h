#pragma once

#include <cstdint>

namespace mxrec {

// Less than this, which is 1974 in seconds, is a counter or stands for a missing time.
inline constexpr int64_t kLeastDate = 1 << 27;

// The orders of magnitude of some timestamps, which show when one of them is in another unit.
//
// The clock follows the largest time, so a sample in milliseconds among seconds would make every
// key look ancient. Times in one unit may spread widely, but leave no wide gap below the largest.
// A set is one word and merges in any order, so every rank comes to the same verdict.
class TimeScales {
 public:
  void Add(int64_t time) { bits_ |= BitOf(time); }
  void Add(TimeScales other) { bits_ |= other.bits_; }

  // Whether, on the way up from `now` through the times, one is far larger than the one before:
  // always at 256 times, and never at 128 or less.
  bool LeapFrom(int64_t now) const {
    constexpr int kLeapBits = 8;
    const uint64_t start = BitOf(now);
    uint64_t ahead = start | (start == 0 ? bits_ : bits_ & -start);
    while (ahead & (ahead - 1)) {
      const int from = __builtin_ctzll(ahead);
      ahead &= ahead - 1;
      if (__builtin_ctzll(ahead) - from >= kLeapBits) return true;
    }
    return false;
  }

 private:
  static uint64_t BitOf(int64_t time) {
    return time < kLeastDate ? 0 : uint64_t{1} << (63 - __builtin_clzll(time));
  }

  uint64_t bits_ = 0;  // the highest bit of each time
};

}  // namespace mxrec
