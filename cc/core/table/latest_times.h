#pragma once

#include <algorithm>
#include <cstdint>

#include "cc/core/table/time_scales.h"

namespace mxrec {

// The latest dates of a step's ids, which show when a few of them lie far ahead of all the others.
//
// If the clock followed one faulty sample, such as 2^31 - 1 among today's seconds, every other key
// would look stale. Time is cut into spans of a quarter of the eviction threshold, and this keeps
// the latest few spans that have ids. It merges in any order, so all ranks come to one verdict.
class LatestTimes {
 public:
  explicit LatestTimes(int64_t threshold = 0) : width_(std::max<int64_t>(threshold / 4, 1)) {}

  void Add(int64_t time, int64_t ids = 1) {
    if (time < kLeastDate) return;
    ids_ += ids;
    earliest_ = std::min(earliest_, time);
    Enter({time, ids});
  }
  void Add(const LatestTimes& other) {
    ids_ += other.ids_;
    earliest_ = std::min(earliest_, other.earliest_);
    for (const Span& span : other.spans_) Enter(span);
  }

  // What a clock at `now` should take from a step whose largest timestamp is `latest`. It passes
  // over those beyond a gap if fewer than half the ids have them. A gap has two empty spans, and is
  // wider than all the step's times before it.
  int64_t Credible(int64_t latest, int64_t now) const {
    int64_t ahead = 0;
    for (int i = 0; i + 1 < kSpans && spans_[i].latest > now; ++i) {
      if (2 * (ahead += spans_[i].ids) >= ids_) break;
      const int64_t before = std::max(spans_[i + 1].latest, now);
      const int64_t after = spans_[i].latest;
      if (after / width_ - before / width_ > 2 && after - before > before - earliest_)
        latest = before;
    }
    return latest;
  }

 private:
  static constexpr int kSpans = 8;
  struct Span {
    int64_t latest = 0, ids = 0;
  };

  void Enter(Span entry) {
    const int64_t start = entry.latest - entry.latest % width_;
    for (int i = 0; i < kSpans; ++i) {
      Span& span = spans_[i];
      if (span.latest - start >= width_) continue;
      if (span.latest >= start) {
        span = {std::max(span.latest, entry.latest), span.ids + entry.ids};
      } else {
        std::copy_backward(spans_ + i, spans_ + kSpans - 1, spans_ + kSpans);
        span = entry;
      }
      return;
    }
  }

  int64_t width_;
  int64_t ids_ = 0, earliest_ = INT64_MAX;
  Span spans_[kSpans];  // the latest first
};

}  // namespace mxrec
