// The kernels that find, create, copy and erase a table's rows. kernels.h says what a kernel is.
#pragma once

#include "cc/core/cuda/store_view.h"
#include "cc/core/table/initializer.h"

namespace mxrec::gpu {

struct FindRows {
  IndexView index;
  const int64_t* keys;
  int64_t ids;
  Row* rows;

  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const { rows[i] = index.Find(keys[i]); }
};

// The ids of one call that are *wanted*: those whose row is kNoRow. Three kernels number their
// distinct keys in the order first seen, whatever the order of the threads.
struct WantedIds {
  static constexpr uint32_t kUnclaimed = 0xffffffff;

  const int64_t* keys;  // read only where an id is wanted
  Row* rows;
  int64_t ids;
  uint32_t* claims;  // a hash table of each key's first position
  uint64_t mask, salt;
  uint32_t* places;  // where each wanted id's key lies in it
  int32_t* marks;    // 1 at a first position, and then their running sum
};

struct ClaimKeys : WantedIds {
  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    if (rows[i] != kNoRow) return;
    const int64_t key = keys[i];
    for (uint64_t at = Mix64(key ^ salt) & mask;; at = (at + 1) & mask) {
      // The plain read spares a hot key most of its atomics.
      uint32_t holder = claims[at];
      if (holder == kUnclaimed) holder = CompareAndSwap(&claims[at], kUnclaimed, i);
      if (holder != kUnclaimed && keys[holder] != key) continue;
      if (holder != kUnclaimed && i < holder) AtomicMin(&claims[at], i);
      places[i] = at;
      return;
    }
  }
};

struct MarkFirsts : WantedIds {
  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    marks[i] = rows[i] == kNoRow && claims[places[i]] == i;
  }
};

// Gives them the rows from `first_row` on.
struct NumberRows : WantedIds {
  RowsView store;
  Row first_row;

  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    if (rows[i] != kNoRow) return;
    const uint32_t first = claims[places[i]];
    rows[i] = first_row + marks[first] - 1;
    if (first == i) store.Key(rows[i]) = keys[i];
  }
};

// What a key starts with.
struct InitialRows {
  Initializer initializer;
  uint64_t seed;
  const float* quantiles;
  const float* state;
};

// A launch in which a team takes each of `size` rows.
struct ForEachRow {
  RowsView store;
  int64_t size;

  int64_t count() const { return size; }
  int team_size() const { return Team::SizeFor(store.floats); }
};

struct InitializeRows : ForEachRow {
  Row first_row;
  InitialRows initial;

  MXREC_HOST_DEVICE void operator()(int64_t i, Team team) const {
    const Row row = first_row + i;
    const uint64_t stream = Initializer::StreamOf(initial.seed, store.Key(row));
    float* const values = store.Floats(row);
    for (int d = team.lane; d < store.dim; d += team.size) {
      values[d] = initial.initializer.At(stream, d, initial.quantiles);
    }
    for (int j = team.lane; j < store.state_width(); j += team.size) {
      store.State(row, j) = initial.state[j];
    }
  }
};

// Each row must be named once.
struct WriteRows : ForEachRow {
  const Row* rows;
  const int32_t* sources;  // for each, its place in the next two
  const float* values;
  const float* state;  // or null, to leave it as it is
  int64_t state_stride;

  MXREC_HOST_DEVICE void operator()(int64_t i, Team team) const {
    const Row row = rows[i];
    const int64_t from = sources[i];
    float* const to = store.Floats(row);
    for (int d = team.lane; d < store.dim; d += team.size) to[d] = values[from * store.dim + d];
    for (int j = team.lane; state != nullptr && j < store.state_width(); j += team.size) {
      store.State(row, j) = state[from * state_stride + j];
    }
    if (team.lane == 0) store.Changed(row) = 1;
  }
};

struct ReadRows : ForEachRow {
  const Row* rows;
  int64_t* keys;
  float* values;
  float* state;  // or null

  MXREC_HOST_DEVICE void operator()(int64_t i, Team team) const {
    const Row row = rows[i];
    const float* const from = store.Floats(row);
    for (int d = team.lane; d < store.dim; d += team.size) values[i * store.dim + d] = from[d];
    for (int j = team.lane; state != nullptr && j < store.state_width(); j += team.size) {
      state[i * store.state_width() + j] = store.State(row, j);
    }
    if (team.lane == 0) keys[i] = store.Key(row);
  }
};

struct MoveRows : ForEachRow {
  IndexView index;
  const Row *from, *to;

  MXREC_HOST_DEVICE void operator()(int64_t i, Team team) const {
    const Row source = from[i], target = to[i];
    for (int j = team.lane; j < store.floats; j += team.size) {
      store.Floats(target)[j] = store.Floats(source)[j];
    }
    if (team.lane != 0) return;
    for (int j = 0; j < store.scalars; ++j) store.Scalars(target)[j] = store.Scalars(source)[j];
    store.Changed(target) = store.Changed(source);
    index.Replace(store.Key(target) = store.Key(source), target);
  }
};

struct IndexRows {
  IndexView index;
  RowsView store;
  Row first_row;
  int64_t size;

  int64_t count() const { return size; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    index.Insert(store.Key(first_row + i), first_row + i);
  }
};

struct UnindexRows {
  IndexView index;
  RowsView store;
  const Row* rows;
  int64_t size;

  int64_t count() const { return size; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    index.Replace(store.Key(rows[i]), IndexView::kErased);
  }
};

struct ForgetChanges {
  RowsView store;
  int64_t size;

  int64_t count() const { return size; }
  MXREC_HOST_DEVICE void operator()(int64_t row) const { store.Changed(row) = 0; }
};

}  // namespace mxrec::gpu
