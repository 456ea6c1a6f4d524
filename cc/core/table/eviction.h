// Which keys a table gives up: its clock, and the rule that reads it. A key's *time* is what the
// clock read, or the timestamp that its id had, when it was last trained.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "cc/core/base/function_ref.h"
#include "cc/core/table/time_scales.h"

namespace mxrec {

inline constexpr int64_t kNoTimestamp = std::numeric_limits<int64_t>::min();
// As a key's time: whatever the table's clock reads after the step.
inline constexpr int64_t kNow = std::numeric_limits<int64_t>::max();

// No count of steps or keys is beyond this, which leaves each of them room to grow.
inline constexpr int64_t kMostSteps = int64_t{1} << 62;
constexpr bool IsCount(int64_t number) { return number >= 0 && number <= kMostSteps; }

// Counts steps until a step brings timestamps. From then on it reads the largest of those that are
// credible: see LatestTimes.
struct TableClock {
  int64_t now = 0;
  bool follows_timestamps = false;

  // After a step whose largest timestamp is `latest`.
  TableClock After(int64_t latest) const {
    if (latest != kNoTimestamp) return {follows_timestamps ? std::max(now, latest) : latest, true};
    return {now + !follows_timestamps, follows_timestamps};
  }
  bool CanRead(int64_t time) const { return follows_timestamps || IsCount(time); }
};

// A key is stale once it has gone untrained for `threshold`. Without one, no key ever is.
struct EvictionRule {
  std::optional<int64_t> threshold;
  TableClock clock;

  bool IsStale(int64_t time) const {
    // Unsigned, as two timestamps can be further apart than an int64 holds.
    return threshold && time <= clock.now &&
           static_cast<uint64_t>(clock.now) - time >= static_cast<uint64_t>(*threshold);
  }

  // Whether a step's largest timestamp seems to be in another unit, and would make other keys
  // stale. `times` gives all of the step's, and is called only if the answer depends on them.
  bool Refuses(int64_t latest, const FunctionRef<TimeScales()>& times) const {
    // A clock that stays below the threshold evicts no key with a date.
    return threshold && latest > clock.now && latest > *threshold && times().LeapFrom(clock.now);
  }
};

}  // namespace mxrec
