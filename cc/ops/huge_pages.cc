#include "cc/ops/huge_pages.h"

#include <sys/mman.h>

#include <map>
#include <mutex>

#include "cc/core/base/slab_array.h"

namespace mxrec {
namespace {

constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack
constexpr int64_t kLeastBytes = 16 * kHugePage;
constexpr size_t kMostVariables = 1024;

// Whether this read is the one that brings the variable's total up to its size. The total then
// starts again from far below, as the memory may by then be another variable's.
bool IsDue(const void* variable, int64_t size, int64_t read) {
  static std::mutex mutex;
  static auto& totals = *new std::map<const void*, int64_t>;
  const std::lock_guard lock(mutex);
  if (totals.size() == kMostVariables) totals.clear();
  int64_t& total = totals[variable];
  // One call alone never pays: a variable that is assigned to has new memory each time.
  if ((total += std::min(read, size / 8)) < size) return false;
  total = -64 * size;
  return true;
}

}  // namespace

void NoteRandomReads(const void* variable, int64_t size, int64_t read, const Workers& workers) {
  if (size < kLeastBytes || !IsDue(variable, size, read)) return;
  char* const start = static_cast<char*>(const_cast<void*>(variable));
  AdviseHugePages(start, size);
  const int64_t skip = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  workers.ForRanges((size - skip) / kHugePage, 16, [&](int64_t begin, int64_t end) {
    madvise(start + skip + begin * kHugePage, (end - begin) * kHugePage, kCollapse);
  });
}

}  // namespace mxrec
