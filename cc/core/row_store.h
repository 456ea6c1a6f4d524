#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/key_index.h"
#include "cc/core/slab_array.h"

namespace mxrec {

// Keys with their rows. A row keeps its number and address until its key is erased, and is then
// reused. Not thread-safe for writers.
//
// A row is `floats` floats: values, then state vectors. Its `scalars` floats of state lie in a
// second array, where they cannot push rows off cache-line boundaries.
class RowStore {
 public:
  RowStore(int floats, int scalars);

  int64_t size() const { return index_.size(); }
  int64_t bytes() const;
  // Every row number in use is below this.
  int64_t end() const { return live_.size(); }
  const KeyIndex& index() const { return index_; }

  // The key must be absent. The row's contents are unspecified. Throws std::bad_alloc, and then
  // holds the same keys as before.
  Row Insert(int64_t key);
  // Returns whether the key was there. Never throws.
  bool Erase(int64_t key);

  bool IsLive(Row row) const { return live_[row]; }
  int64_t Key(Row row) const { return *keys_.At<int64_t>(row); }
  float* Floats(Row row) const { return floats_.At<float>(row); }
  float* Scalars(Row row) const { return scalars_.At<float>(row); }
  SlabArray::View floats() const { return floats_.view(); }
  SlabArray::View scalars() const { return scalars_.view(); }

 private:
  KeyIndex index_;
  SlabArray floats_, scalars_;
  SlabArray keys_;  // a free row holds the number of the next free row here
  std::vector<bool> live_;
  Row first_free_ = kNoRow;
};

}  // namespace mxrec
