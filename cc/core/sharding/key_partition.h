#pragma once

#include <vector>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/base/hash.h"

namespace mxrec {

// The rank that holds a key. Checkpoints note how many ranks wrote them and rely on this to skip
// other ranks' files, so it must never change.
inline int OwnerOf(int64_t key, int ranks) {
  return (Mix64(key + 0x632be59bd9b4e019u) >> 32) * ranks >> 32;
}

// Where each distinct key of a call goes: to which owner, and where among that owner's keys.
class KeyPartition {
 public:
  struct Destination {
    int32_t owner, index;
  };
  static constexpr int32_t kNowhere = -1;  // as an owner

  KeyPartition() = default;
  // A key for whose number stays(number) is true goes nowhere.
  template <class Stays>
  KeyPartition(const DistinctKeys& keys, int owners, const Stays& stays)
      : destinations_(keys.size()), counts_(owners) {
    for (int64_t n = 0; n < keys.size(); ++n) {
      const int owner = OwnerOf(keys[n], owners);
      destinations_[n] = stays(n) ? Destination{kNowhere, 0} : Destination{owner, counts_[owner]++};
    }
  }

  Destination operator[](int64_t number) const { return destinations_[number]; }
  // How many keys each owner gets.
  const std::vector<int32_t>& counts() const { return counts_; }

 private:
  std::vector<Destination> destinations_;
  std::vector<int32_t> counts_;
};

}  // namespace mxrec
