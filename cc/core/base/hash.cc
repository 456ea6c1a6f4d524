#include "cc/core/base/hash.h"

#include <atomic>
#include <random>

namespace mxrec {

uint64_t NewSalt() {
  static const uint64_t process_salt = std::random_device()();
  static std::atomic<uint64_t> count{0};
  return Mix64(process_salt << 32 | ++count);
}

}  // namespace mxrec
