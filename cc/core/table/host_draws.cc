// HostTable: random keys.
#include <cmath>

#include "cc/core/base/error.h"
#include "cc/core/table/host_table.h"

namespace mxrec {
namespace {

// A power that changes at every step must not leave a sampler behind for each.
constexpr size_t kMostSamplers = 4;
// A key that was never counted, or long ago, keeps some chance.
constexpr double kLeastCount = 0x1p-24;

}  // namespace

Drawn HostTable::Draw(const DrawRequest& request,
                      const FunctionRef<FoundKeys(int64_t count)>& allocate) const {
  const auto [count, power, seed] = request;
  if (count < 0 || !(power >= 0 && power <= kMostPower)) {
    FailInvalid("random_keys of table '", name(), "' needs a count of at least 0, and a power ",
                "from 0 to ", kMostPower, ".");
  }
  const auto lock = ReadLock();
  if (power > 0 && options_.scoring() != WhenFull::kLfu) {
    FailInvalid("Table '", name(), "' does not count its keys. Create it with count_keys=True.");
  }
  const std::lock_guard draws(draws_mutex_);
  if (samplers_.size() == kMostSamplers && samplers_.count(power) == 0) samplers_.clear();
  KeySampler& sampler = samplers_[power];
  sampler.Refresh(store_->end(), [&](Row row) -> float {
    if (!store_->IsLive(row) || padding_.IsUnread(store_->Key(row), /*pooled=*/true)) return 0;
    if (request.power == 0) return 1;
    return std::pow(std::max(counters_.usage.Usage(store_->Score(row)), kLeastCount),
                    request.power);
  });
  const Drawn drawn{sampler.total(), Mix64(Mix64(seed) + draws_++)};
  const int64_t given = drawn.total_weight > 0 ? count : 0;
  const FoundKeys found = allocate(given);
  for (int64_t i = 0; i < given; ++i) {
    const uint64_t bits = Mix64(drawn.stream + (i + 1) * 0x9e3779b97f4a7c15);
    const Row row = sampler.Find((bits >> 11) * 0x1p-53);
    found.keys[i] = store_->Key(row);
    found.values[i] = sampler.weight(row);
    GiveString(row, i, found);
  }
  return drawn;
}

void HostTable::NoteWeights(RowList rows, bool only_counts) {
  for (auto& [power, sampler] : samplers_) {
    if (power > 0 || !only_counts) sampler.Note(rows);
  }
}

}  // namespace mxrec
