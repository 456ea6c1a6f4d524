#pragma once

#include <cstddef>

namespace mxrec {

// Call before reading a matrix at random. If the same large buffer keeps coming back, each call has
// Linux move a few more megabytes of it onto huge pages, where such reads miss the TLB far less.
// Its address and contents stay as they are. Thread-safe.
void EaseOntoHugePages(const void* data, size_t bytes);

}  // namespace mxrec
