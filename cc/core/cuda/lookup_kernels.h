// The kernels that find what the ids of a table's lookup read. kernels.h says what a kernel is.
#pragma once

#include "cc/core/cuda/pack.h"
#include "cc/core/cuda/store_kernels.h"

namespace mxrec::gpu {

// Padding, in device memory.
struct PaddingView {
  MXREC_HOST_DEVICE bool IsPaddingIdx(int64_t key) const { return has_index && key == index; }
  MXREC_HOST_DEVICE bool IsPaddingKey(int64_t key) const {
    for (int64_t low = 0, high = key_count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (keys[middle] == key) return true;
      keys[middle] < key ? low = middle + 1 : high = middle;
    }
    return false;
  }
  MXREC_HOST_DEVICE bool IsUnread(int64_t key, bool pooled) const {
    return IsPaddingIdx(key) || (pooled && (IsPaddingKey(key) || (masks_zero && key == 0)));
  }

  bool has_index, masks_zero;
  int64_t index;
  const int64_t* keys;  // rising
  int64_t key_count;
};

// What an id reads: the address of dim floats, whose lowest bits may say to take something else.
struct Origin {
  enum Kind { kStored, kNothing, kInitial };
  static MXREC_HOST_DEVICE Origin Of(const float* values, Kind kind) {
    return {reinterpret_cast<uintptr_t>(values) | kind};
  }
  MXREC_HOST_DEVICE const float* values() const {
    return reinterpret_cast<const float*>(bits & ~uintptr_t{3});
  }
  MXREC_HOST_DEVICE Kind kind() const { return static_cast<Kind>(bits & 3); }

  uintptr_t bits;
};

// A table's totals are spread over several of these, so that their atomics seldom meet.
struct Tally {
  static constexpr int kCount = 64;
  unsigned long long unread, missed;
};

// A team takes kWarp ids, and counts them together.
struct ResolveKeys {
  IndexView index;
  RowsView store;
  PaddingView padding;
  const int64_t* keys;
  int64_t ids;
  bool pooled;
  bool reads_initial;        // whether a key without a row does, in place of `default_row`
  const float* default_row;  // never null
  Row* rows;
  Origin* origins;
  Tally* tallies;

  int64_t count() const { return (ids + kWarp - 1) / kWarp; }
  int team_size() const { return kWarp; }

  MXREC_HOST_DEVICE void operator()(int64_t group, Team team) const {
    uint32_t unread = 0, missed = 0;
    const int64_t begin = group * kWarp, end = begin + kWarp < ids ? begin + kWarp : ids;
    for (int64_t i = begin + team.lane; i < end; i += team.size) {
      const int64_t key = keys[i];
      if (padding.IsUnread(key, pooled)) {
        rows[i] = kLeftOut;
        origins[i] = Origin::Of(default_row, Origin::kNothing);
        ++unread;
        continue;
      }
      const Row row = index.Find(key);
      const bool padding_key = !pooled && padding.IsPaddingKey(key);
      const Origin::Kind without =
          reads_initial || padding_key ? Origin::kInitial : Origin::kStored;
      rows[i] = padding_key ? kLeftOut : row;
      origins[i] = row != kNoRow ? Origin::Of(store.Floats(row), Origin::kStored)
                                 : Origin::Of(default_row, without);
      missed += row == kNoRow && !padding_key;
    }
    if (!team.Any(unread + missed > 0)) return;
    unread = team.Sum(unread), missed = team.Sum(missed);
    Tally& tally = tallies[group % Tally::kCount];
    if (team.lane == 0 && unread > 0) AtomicAdd(&tally.unread, unread);
    if (team.lane == 0 && missed > 0) AtomicAdd(&tally.missed, missed);
  }
};

// A source, as in forward_kernels.h.
struct TableSource {
  using Element = float;
  template <int kLanes>
  struct Fetched {
    Floats<kLanes> pack;
    bool kept, initial;
  };

  template <int kLanes>
  MXREC_HOST_DEVICE Fetched<kLanes> Fetch(int64_t i, int column) const {
    const Origin origin = origins[i];
    return {Floats<kLanes>::From(origin.values() + column), origin.kind() != Origin::kNothing,
            origin.kind() == Origin::kInitial};
  }
  template <int kLanes>
  MXREC_HOST_DEVICE Floats<kLanes> Values(const Fetched<kLanes>& fetched, int64_t i,
                                          int column) const {
    if (!fetched.initial) return fetched.pack;
    const uint64_t stream = Initializer::StreamOf(initial.seed, keys[i]);
    Floats<kLanes> values;
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) {
      values[l] = initial.initializer.At(stream, column + l, initial.quantiles);
    }
    return values;
  }
  // Rows start at multiples of their width in a slab.
  bool HoldsFullPacks() const { return true; }

  const Origin* origins;
  const int64_t* keys;
  InitialRows initial;
};

// Makes the ids that a lookup reads wanted, to have their keys counted.
struct WantRead {
  PaddingView padding;
  const int64_t* keys;
  int64_t ids;
  bool pooled;
  Row* rows;

  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    rows[i] = padding.IsUnread(keys[i], pooled) ? kLeftOut : kNoRow;
  }
};

}  // namespace mxrec::gpu
