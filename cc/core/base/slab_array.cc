#include "cc/core/base/slab_array.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace mxrec {
namespace {

// Large enough that the part of a slab past its last whole huge page is a small share of it.
constexpr size_t kLeastSlabBytes = 16 * kHugePage;
constexpr size_t kFirstWritableBytes = 64 << 10;

}  // namespace

void AdviseHugePages(void* start, size_t bytes) {
  const size_t skip = std::min(bytes, -reinterpret_cast<uintptr_t>(start) & (kHugePage - 1));
  madvise(static_cast<char*>(start) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

SlabArray::SlabArray(size_t item_bytes) : item_bytes_(item_bytes) {
  while (item_bytes > 0 && item_bytes << shift_ < kLeastSlabBytes) ++shift_;
}

SlabArray::~SlabArray() {
  for (void* mapping : mappings_) munmap(mapping, MappedBytes());
}

// One huge page more than a slab, to leave room for aligning it.
size_t SlabArray::MappedBytes() const { return (item_bytes_ << shift_) + kHugePage; }

void SlabArray::Grow() {
  const size_t slab_items = size_t{1} << shift_;
  if (usable_ == slabs_.size() * slab_items) AddSlab();
  // A power of two, so that it ends where a huge page does.
  size_t bytes = kFirstWritableBytes;
  while (bytes < (usable_ + 1) * item_bytes_) bytes *= 2;
  bytes = std::min(bytes, item_bytes_ << shift_);
  if (slabs_.size() > 1) bytes = item_bytes_ << shift_;
  if (mprotect(slabs_.back(), bytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  usable_ = (slabs_.size() - 1) * slab_items + bytes / item_bytes_;
}

void SlabArray::AddSlab() {
  if (slabs_.size() == slabs_.capacity()) {
    mappings_.reserve(2 * slabs_.size() + 1);
    slabs_.reserve(2 * slabs_.size() + 1);
  }
  void* const mapping = mmap(nullptr, MappedBytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  char* const slab =
      static_cast<char*>(mapping) + (-reinterpret_cast<uintptr_t>(mapping) & (kHugePage - 1));
  // Random reads of a large table miss the TLB without huge pages. The array's start keeps small
  // pages, so that a small table stays small.
  const size_t skip = slabs_.empty() ? kHugePage : 0;
  AdviseHugePages(slab + skip, (item_bytes_ << shift_) - skip);
  mappings_.push_back(mapping);
  slabs_.push_back(slab);
}

void SlabArray::Release(size_t begin, size_t end) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  while (item_bytes_ > 0 && begin < end) {
    const size_t stop = std::min(end, ((begin >> shift_) + 1) << shift_);
    const auto first = reinterpret_cast<uintptr_t>(At<char>(begin));
    const uintptr_t from = (first + page - 1) / page * page;
    const uintptr_t to = (first + (stop - begin) * item_bytes_) / page * page;
    if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_DONTNEED);
    begin = stop;
  }
}

}  // namespace mxrec
