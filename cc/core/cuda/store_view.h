// A DeviceStore as its kernels see it.
#pragma once

#include "cc/core/bags/bags.h"
#include "cc/core/base/hash.h"
#include "cc/core/cuda/team.h"

namespace mxrec::gpu {

// Maps keys to rows by linear probing. The marks lie in a slot's row, so no key is reserved.
struct IndexView {
  static constexpr Row kFree = kNoRow, kErased = kLeftOut;
  struct alignas(16) Slot {
    int64_t key;
    Row row;
    uint32_t unused;
  };

  // kNoRow if the key is absent.
  MXREC_HOST_DEVICE Row Find(int64_t key) const {
    for (uint64_t at = Home(key);; at = (at + 1) & mask) {
      const Slot slot = slots[at];
      if (slot.row == kFree || (slot.key == key && slot.row != kErased)) return slot.row;
    }
  }
  // Gives a key that is present another row, or kErased.
  MXREC_HOST_DEVICE void Replace(int64_t key, Row row) const {
    uint64_t at = Home(key);
    while (slots[at].key != key || slots[at].row == kErased) at = (at + 1) & mask;
    slots[at].row = row;
  }
  // The key must be absent, and no other thread of the launch may bring it or look for any.
  MXREC_HOST_DEVICE void Insert(int64_t key, Row row) const {
    uint64_t at = Home(key);
    while (CompareAndSwap(&slots[at].row, kFree, row) != kFree) at = (at + 1) & mask;
    slots[at].key = key;
  }
  MXREC_HOST_DEVICE uint64_t Home(int64_t key) const { return Mix64(key ^ salt) & mask; }

  Slot* slots;
  uint64_t mask;
  uint64_t salt;
};

// A slab holds 2^shift rows: all their keys, their floats and their scalars (see RowLayout), and
// then a byte for each that says whether it has changed.
struct RowsView {
  MXREC_HOST_DEVICE int64_t& Key(Row row) const { return *At<int64_t>(row, 0, 1); }
  MXREC_HOST_DEVICE float* Floats(Row row) const { return At<float>(row, 8, floats); }
  MXREC_HOST_DEVICE float* Scalars(Row row) const {
    return At<float>(row, 8 + 4 * floats, scalars);
  }
  MXREC_HOST_DEVICE uint8_t& Changed(Row row) const {
    return *At<uint8_t>(row, row_bytes() - 1, 1);
  }

  MXREC_HOST_DEVICE int row_bytes() const { return 8 + 4 * (floats + scalars) + 1; }
  MXREC_HOST_DEVICE int state_width() const { return floats - dim + scalars; }
  MXREC_HOST_DEVICE float& State(Row row, int i) const {
    return dim + i < floats ? Floats(row)[dim + i] : Scalars(row)[dim + i - floats];
  }

  // In the part of the slab that has `bytes_before` of each row before it.
  template <class T>
  MXREC_HOST_DEVICE T* At(Row row, uint32_t bytes_before, uint32_t width) const {
    T* const part = reinterpret_cast<T*>(slabs[row >> shift] + (bytes_before << shift));
    return part + (row & ((1u << shift) - 1)) * width;
  }

  char* const* slabs;
  int shift, dim, floats, scalars;
};

}  // namespace mxrec::gpu
