#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

namespace mxrec {

inline constexpr size_t kHugePage = 2 << 20;

// Asks for huge pages wherever a whole one fits in a range. A kernel that refuses is only slower.
void AdviseHugePages(void* start, size_t bytes);

// A growing array of fixed-size items that never move. New items are zero bytes.
//
// Address space is mapped a slab at a time, and memory is taken only as items are written. The
// first slab is made writable bit by bit, since `ulimit -d` and strict overcommit count all that
// is.
class SlabArray {
 public:
  // A copyable view for hot loops, valid until the next Reserve.
  struct View {
    template <class T>
    [[gnu::always_inline]] T* At(size_t i) const {
      return reinterpret_cast<T*>(slabs[i >> shift] + (i & mask) * item_bytes);
    }
    char* const* slabs;
    size_t shift, mask, item_bytes;
  };

  // With `item_bytes` 0 it holds nothing, and At must not be called.
  explicit SlabArray(size_t item_bytes);
  ~SlabArray();
  SlabArray(const SlabArray&) = delete;
  SlabArray& operator=(const SlabArray&) = delete;

  // Makes items [0, count) usable. Throws std::bad_alloc, and then changes no item.
  void Reserve(size_t count) {
    while (item_bytes_ > 0 && count > usable_) Grow();
  }

  // Gives back the whole pages within items [begin, end), which then read as zero bytes.
  void Release(size_t begin, size_t end);

  void Copy(size_t from, size_t to) {
    if (item_bytes_ > 0) std::memcpy(At<char>(to), At<char>(from), item_bytes_);
  }

  View view() const { return {slabs_.data(), shift_, (size_t{1} << shift_) - 1, item_bytes_}; }
  template <class T>
  T* At(size_t i) const {
    return view().At<T>(i);
  }
  size_t item_bytes() const { return item_bytes_; }

 private:
  void Grow();
  void AddSlab();
  size_t MappedBytes() const;

  size_t item_bytes_;
  size_t shift_ = 0;
  size_t usable_ = 0;  // items
  std::vector<char*> slabs_;
  std::vector<void*> mappings_;
};

}  // namespace mxrec
