#pragma once

#include <algorithm>

#include "cc/core/bags/bags.h"
#include "cc/core/base/prefetch.h"
#include "cc/core/base/slab_array.h"

namespace mxrec {

// The two parts of one row, in a frame or in a record. RowLayout says what they hold.
template <class Float>
struct RowView {
  Float* floats;
  Float* scalars;
};

// The RAM that rows lie in, as numbered *frames* whose addresses never change.
//
// A frame is `floats` floats. Its `scalars` lie in a second array, where they cannot push frames
// off cache-line boundaries. A *record* is both, packed.
class RowMemory {
 public:
  RowMemory(int floats, int scalars)
      : float_count_(floats),
        scalar_count_(scalars),
        floats_(floats * sizeof(float)),
        scalars_(scalars * sizeof(float)) {}

  int64_t record_bytes() const { return floats_.item_bytes() + scalars_.item_bytes(); }

  void Reserve(size_t frames) {
    floats_.Reserve(frames);
    scalars_.Reserve(frames);
  }
  // Gives the memory of frames [begin, end) back to the system.
  void Release(size_t begin, size_t end) {
    floats_.Release(begin, end);
    scalars_.Release(begin, end);
  }

  void Copy(Row from, Row to) {
    floats_.Copy(from, to);
    scalars_.Copy(from, to);
  }

  float* Floats(Row frame) const { return floats_.At<float>(frame); }
  // Null if there are none.
  float* Scalars(Row frame) const { return scalar_count_ ? scalars_.At<float>(frame) : nullptr; }
  RowView<float> InFrame(Row frame) const { return {Floats(frame), Scalars(frame)}; }
  RowView<const float> InRecord(const float* record) const {
    return {record, record + float_count_};
  }
  SlabArray::View floats() const { return floats_.view(); }
  SlabArray::View scalars() const { return scalars_.view(); }
  int float_count() const { return float_count_; }

  void Pack(Row frame, float* record) const { Pack(InFrame(frame), record); }
  template <class Float>
  void Pack(RowView<Float> row, float* record) const {
    std::copy_n(row.scalars, scalar_count_, std::copy_n(row.floats, float_count_, record));
  }
  void Unpack(const float* record, Row frame) const { Write(InRecord(record), frame); }
  template <class Float>
  void Write(RowView<Float> row, Row frame) const {
    std::copy_n(row.floats, float_count_, Floats(frame));
    std::copy_n(row.scalars, scalar_count_, Scalars(frame));
  }
  void Prefetch(Row frame) const {
    PrefetchBytes(Floats(frame), std::min<int64_t>(floats_.item_bytes(), kMostPrefetchedBytes));
  }

 private:
  const int float_count_, scalar_count_;
  SlabArray floats_, scalars_;
};

}  // namespace mxrec
