#include "cc/core/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

namespace mxrec {
namespace {

constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1. Older kernels refuse it.
constexpr uintptr_t kHugePage = 2 << 20;
constexpr size_t kLeastBytes = 32 * kHugePage;
constexpr size_t kBytesPerCall = 8 * kHugePage;
// A temporary tensor is not worth moving.
constexpr int64_t kCallsBeforeStart = 4;
constexpr size_t kMostBuffers = 1024;

bool SystemAllowsHugePages() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return setting.find("[never]") == std::string::npos;
}

// How many times the buffer has been seen before.
int64_t CountCall(const void* data, size_t bytes) {
  static std::mutex mutex;
  static auto& calls = *new std::map<std::pair<const void*, size_t>, int64_t>;
  const std::lock_guard lock(mutex);
  if (calls.size() == kMostBuffers) calls.clear();
  return calls[{data, bytes}]++;
}

}  // namespace

void EaseOntoHugePages(const void* data, size_t bytes) {
  static const bool allowed = SystemAllowsHugePages();
  if (bytes < kLeastBytes || !allowed) return;
  const int64_t turn = CountCall(data, bytes) - kCallsBeforeStart;
  const auto first = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (first + kHugePage - 1) / kHugePage * kHugePage + turn * kBytesPerCall;
  const uintptr_t end = std::min((first + bytes) / kHugePage * kHugePage, begin + kBytesPerCall);
  if (turn >= 0 && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, kCollapse);
}

}  // namespace mxrec
