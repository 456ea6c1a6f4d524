#include "cc/core/sharding/routing_plan.h"

#include <atomic>
#include <numeric>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/sharding/key_partition.h"

namespace mxrec {
namespace {

uint64_t NewPlanId() {
  static std::atomic<uint64_t> next{uint64_t{1} << 63};
  return next++;
}

}  // namespace

RoutingPlan::RoutingPlan(const std::vector<Ids>& lists, int owners, const LeaveOut* leave_out)
    : id_(NewPlanId()), starts_(owners + 1) {
  int64_t ids = 0;
  for (const Ids& list : lists) ids += list.count;
  DistinctKeys distinct(CheckedIdCount(ids));
  for (const Ids& list : lists) distinct.Add(list.keys, list.count, list.numbers);

  // By the order first seen: each key's owner at first, and then its number. One entry more
  // stands for the ids that are left out.
  const Row count = distinct.size();
  std::vector<Row> places(count + 1, leave_out != nullptr ? kLeftOut : 0);
  for (size_t l = 0; leave_out != nullptr && l < lists.size(); ++l) {
    (*leave_out)(l);
    for (int64_t i = 0; i < lists[l].count; ++i) places[std::min(lists[l].numbers[i], count)] = 0;
  }
  places[count] = kLeftOut;
  for (Row n = 0; n < count; ++n) {
    if (places[n] != kLeftOut) ++starts_[1 + (places[n] = OwnerOf(distinct[n], owners))];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());

  keys_.resize(starts_.back());
  std::vector<int64_t> next = starts_;
  for (Row n = 0; n < count; ++n) {
    if (places[n] != kLeftOut) keys_[places[n] = next[places[n]]++] = distinct[n];
  }
  for (const auto [keys, size, numbers] : lists) {
    for (int64_t i = 0; i < size; ++i) numbers[i] = places[std::min(numbers[i], count)];
  }
}

void KeptRoutes::Keep(std::shared_ptr<const RoutingPlan> plan) {
  const std::lock_guard lock(mutex_);
  own_ = std::move(plan);
}

void KeptRoutes::Keep(int asker, std::shared_ptr<const ServedKeys> served) {
  const std::lock_guard lock(mutex_);
  served_.resize(std::max<size_t>(served_.size(), asker + 1));
  served_[asker] = std::move(served);
}

std::shared_ptr<const RoutingPlan> KeptRoutes::Own(uint64_t plan) const {
  const std::lock_guard lock(mutex_);
  return own_ && own_->id() == plan ? own_ : nullptr;
}

std::shared_ptr<const ServedKeys> KeptRoutes::ServedTo(int asker, uint64_t plan) const {
  const std::lock_guard lock(mutex_);
  const auto served = static_cast<size_t>(asker) < served_.size() ? served_[asker] : nullptr;
  return served && served->plan == plan ? served : nullptr;
}

}  // namespace mxrec
