#pragma once

#include <bitset>
#include <cstdint>

namespace mxrec {

struct FilePlace {
  int descriptor;
  int64_t offset;
};

inline constexpr int kMostCachedReads = 64;

// Copies `bytes` from each place to `to`, end to end, as far as the page cache has them, and says
// which it did. It never waits for a disk, and does nothing where the system has no such reads.
//
// A system call can cost as much as the read, so all go in one, by Linux's asynchronous interface.
// A mapping would be faster still, but would count the page cache as the process's own memory, and
// turn a disk's error into a signal.
std::bitset<kMostCachedReads> ReadCached(const FilePlace* places, int count, int64_t bytes,
                                         char* to);

}  // namespace mxrec
