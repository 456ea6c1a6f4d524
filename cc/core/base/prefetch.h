#pragma once

namespace mxrec {

inline constexpr int kCacheLine = 64;

// Where a prefetch leaves its line. The values are the builtin's.
enum class Cache { kFirstLevel = 3, kSecondLevel = 2 };

// Use this and not the builtin: GCC drops every call of a function that does nothing but run that.
template <Cache kCache = Cache::kFirstLevel>
[[gnu::always_inline]] inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address, 0, static_cast<int>(kCache));
  asm volatile("");
}

// Prefetches every line of a range. One of whole lines is taken to start at a line.
template <Cache kCache = Cache::kFirstLevel>
[[gnu::always_inline]] inline void PrefetchBytes(const void* address, int bytes) {
  const char* const start = static_cast<const char*>(address);
  for (int i = 0; i < bytes; i += kCacheLine) PrefetchLine<kCache>(start + i);
  if (bytes % kCacheLine != 0) PrefetchLine<kCache>(start + bytes - 1);
}

// Of one row: the processor's own prefetcher follows a longer one.
inline constexpr int kMostPrefetchedBytes = 1024;

}  // namespace mxrec
