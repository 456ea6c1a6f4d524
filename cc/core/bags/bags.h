// How a flat list of ids divides into bags, and how a bag's rows are combined.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <utility>

#include "cc/core/base/host_device.h"

namespace mxrec {

// Positions within one call are held in 32 bits.
inline constexpr int64_t kMaxIds = std::numeric_limits<int32_t>::max();

// Returns `ids`, or throws if one call cannot take that many.
int64_t CheckedIdCount(int64_t ids);

// The number of a row in a matrix or a table, or one of the two marks below.
using Row = uint32_t;
inline constexpr Row kNoRow = 0xffffffff;    // the key has no row yet
inline constexpr Row kLeftOut = 0xfffffffe;  // padding: it takes no gradient
inline constexpr int64_t kMaxRows = kLeftOut;

// How many of `size` ids are not padding.
MXREC_HOST_DEVICE inline int64_t CountKept(const Row* rows, int64_t size) {
  int64_t kept = 0;
  for (int64_t i = 0; i < size; ++i) kept += rows[i] != kLeftOut;
  return kept;
}

// A checked view: every id lies in exactly one bag. It borrows the offsets.
class Bags {
 public:
  Bags() = default;
  static Bags OfWidth(int64_t count, int64_t width);
  // offsets[b] is where bag b starts. With `include_last`, a final entry marks the end.
  static Bags FromOffsets(const int64_t* offsets, int64_t size, int64_t ids, bool include_last);

  MXREC_HOST_DEVICE int64_t count() const { return count_; }
  MXREC_HOST_DEVICE int64_t ids() const { return ids_; }
  // That of every bag, or 0 if they have offsets.
  int64_t width() const { return width_; }
  bool one_id_each() const { return width_ == 1; }
  // The position of the bag's first id; Start(count()) is ids().
  MXREC_HOST_DEVICE int64_t Start(int64_t bag) const {
    return offsets_ == nullptr ? bag * width_ : bag < count_ ? offsets_[bag] : ids_;
  }
  // The bag of the id at `position`.
  MXREC_HOST_DEVICE int64_t BagOf(int64_t position) const {
    if (offsets_ == nullptr) return position / width_;
    return FirstBagWhere([&](int64_t bag) { return offsets_[bag] > position; }) - 1;
  }

  // The same bags, reading their offsets, if they have any, from copy(offsets, count()).
  template <class Copy>
  Bags WithOffsetsFrom(const Copy& copy) const {
    return offsets_ == nullptr ? *this : Bags(count_, ids_, width_, copy(offsets_, count_));
  }

  // Cuts the bags into runs of about `grain` ids. Part(i) is the first bag of run i and the first
  // bag after it; a run is empty where one long bag covers it.
  int64_t Parts(int64_t grain) const { return (ids_ + count_ + grain - 1) / grain; }
  std::pair<int64_t, int64_t> Part(int64_t i, int64_t grain) const {
    return {FirstBagFrom(i * grain), FirstBagFrom((i + 1) * grain)};
  }

 private:
  Bags(int64_t count, int64_t ids, int64_t width, const int64_t* offsets);
  int64_t FirstBagFrom(int64_t work) const;

  // By bisection, so `holds` must be true of all later bags too. count() if there is none.
  template <class Condition>
  MXREC_HOST_DEVICE int64_t FirstBagWhere(const Condition& holds) const {
    int64_t low = 0, high = count_;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (holds(middle)) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  int64_t count_ = 0;
  int64_t ids_ = 0;
  int64_t width_ = 0;
  const int64_t* offsets_ = nullptr;
};

enum class Mode { kSum, kMean, kSqrtn, kMax };

// A is the type that sums are taken in: float or double.
template <class A>
struct Reduction {
  Bags bags;
  Mode mode = Mode::kSum;
  const A* weights = nullptr;  // one an id, or null

  // What the bag's weighted sum is divided by; 0 means that the result is zeros. `rows` is null
  // when no id is left out, or else has an entry for each id of this bag.
  MXREC_HOST_DEVICE A Divisor(int64_t bag, const Row* rows) const {
    if (mode == Mode::kSum || mode == Mode::kMax) return 1;
    const int64_t start = bags.Start(bag), size = bags.Start(bag + 1) - start;
    double total = 0;
    if (weights == nullptr) {
      total = rows == nullptr ? size : CountKept(rows, size);
    } else {
      for (int64_t i = 0; i < size; ++i) {
        const double weight = weights[start + i];
        if (rows != nullptr && rows[i] == kLeftOut) continue;
        total += mode == Mode::kMean ? weight : weight * weight;
      }
    }
    return mode == Mode::kMean ? total : std::sqrt(total);
  }
};

}  // namespace mxrec
