#pragma once

#include <vector>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/sharding/message_buffer.h"

namespace mxrec {

// Where each distinct key of a call goes: to which owner, and where among that owner's keys.
class Seats {
 public:
  struct Seat {
    int32_t owner, index;
  };
  static constexpr int32_t kNowhere = -1;  // as an owner

  Seats() = default;
  // A key for which stays(key) is true goes nowhere.
  template <class Stays>
  Seats(const DistinctKeys& keys, int owners, const Stays& stays)
      : seats_(keys.size()), counts_(owners) {
    for (int64_t n = 0; n < keys.size(); ++n) {
      const int owner = OwnerOf(keys[n], owners);
      seats_[n] = stays(keys[n]) ? Seat{kNowhere, 0} : Seat{owner, counts_[owner]++};
    }
  }

  Seat operator[](int64_t number) const { return seats_[number]; }
  // How many keys each owner gets.
  const std::vector<int32_t>& counts() const { return counts_; }

 private:
  std::vector<Seat> seats_;
  std::vector<int32_t> counts_;
};

}  // namespace mxrec
