#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/base/function_ref.h"

namespace mxrec {

// The distinct keys of some ids, numbered owner by owner, and for each in the order first seen.
class RoutingPlan {
 public:
  struct Ids {
    const int64_t* keys;
    int64_t count;
    Row* numbers;  // output: that of each id's key
  };
  // Sets the numbers of a list's ids that go nowhere to kLeftOut. A key with no others gets none.
  using LeaveOut = FunctionRef<void(size_t list)>;

  RoutingPlan(const std::vector<Ids>& lists, int owners, const LeaveOut* leave_out);

  // No other plan has it, nor is it ever a table's index version.
  uint64_t id() const { return id_; }
  int64_t size() const { return keys_.size(); }
  const std::vector<int64_t>& keys() const { return keys_; }

  int owners() const { return starts_.size() - 1; }
  // An owner has the numbers from its start up to the next owner's.
  int64_t Start(int owner) const { return starts_[owner]; }
  int64_t Count(int owner) const { return starts_[owner + 1] - starts_[owner]; }
  int OwnerAt(int64_t number) const {
    return std::upper_bound(starts_.begin(), starts_.end(), number) - starts_.begin() - 1;
  }

 private:
  const uint64_t id_;
  std::vector<int64_t> starts_, keys_;
};

// An owner's part of another rank's plan, with the rows that its keys had.
struct ServedKeys {
  uint64_t plan;
  std::vector<int64_t> keys;
  std::vector<Row> rows;
  uint64_t index_version = 0;
};

// What a shard keeps of each rank's latest lookup for training, so that its gradient needs no keys.
// An asker and its owners replace theirs in the same lookup. Every method is thread-safe.
class KeptRoutes {
 public:
  void Keep(std::shared_ptr<const RoutingPlan> plan);
  void Keep(int asker, std::shared_ptr<const ServedKeys> served);
  // Null unless it is the one kept.
  std::shared_ptr<const RoutingPlan> Own(uint64_t plan) const;
  std::shared_ptr<const ServedKeys> ServedTo(int asker, uint64_t plan) const;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const RoutingPlan> own_;
  std::vector<std::shared_ptr<const ServedKeys>> served_;
};

}  // namespace mxrec
