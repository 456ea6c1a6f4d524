#pragma once

#include "cc/core/base/hash.h"

namespace mxrec {

// The rank that holds a key. Checkpoints note how many ranks wrote them and rely on this to skip
// other ranks' files, so it must never change.
inline int OwnerOf(int64_t key, int ranks) {
  return (Mix64(key + 0x632be59bd9b4e019u) >> 32) * ranks >> 32;
}

}  // namespace mxrec
