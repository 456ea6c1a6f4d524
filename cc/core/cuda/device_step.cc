// DeviceTable: gradients, and the optimizer's step.
#include <cmath>
#include <numeric>

#include "cc/core/cuda/device_table.h"
#include "cc/core/cuda/sorted_terms.h"
#include "cc/core/pooling/pool_gradient.h"

namespace mxrec::gpu {
namespace {

// The same gradient, with each array that KeyGradient::on_device speaks of replaced by
// copy(array, size). A null one stays so.
template <class Copy>
KeyGradient Copied(KeyGradient lookup, int dim, const Copy& copy) {
  BagGradient<float>& gradient = lookup.gradient;
  const int64_t ids = lookup.ids(), bags = gradient.reduction.bags.count();
  const auto replace = [&](auto*& array, int64_t size) {
    if (array != nullptr) array = copy(array, size);
  };
  replace(lookup.keys, ids);
  replace(gradient.rows, ids);
  replace(gradient.reduction.weights, ids);
  replace(gradient.winners, bags * dim);
  replace(gradient.upstream,
          bags > 0 ? (bags - 1) * (gradient.stride ? gradient.stride : dim) + dim : 0);
  lookup.on_device = !lookup.on_device;
  return lookup;
}

}  // namespace

class DeviceTable::Step final : public Transaction {
 public:
  Step(DeviceTable& table, const Update& update)
      : table_(table), lock_(table.WriteLock()), update_(update) {}

  void Prepare(const Workers&) override {
    table_.CheckStep(update_.learning_rate);
    const int64_t ids = CheckedIdCount(CountIds(*update_.gradients));
    flags_ = scratch_.Filled<Flags>(1, 0);
    Row* const rows = scratch_.Allocate<Row>(ids);
    int64_t* const wanted_keys = scratch_.Allocate<int64_t>(ids);
    const auto upload = [&](const auto* array, int64_t size) {
      return scratch_.Upload(array, size);
    };
    std::vector<BagGradient<float>> gradients;
    int64_t first = 0;
    for (KeyGradient lookup : *update_.gradients) {
      if (!lookup.on_device) lookup = Copied(lookup, table_.dim(), upload);
      device_.Launch(RefindRows{store_.index(), table_.device_padding_, lookup.keys,
                                lookup.gradient.rows, lookup.ids(),
                                lookup.index_version == table_.index_version_, rows + first,
                                wanted_keys + first, &flags_->any_wanted});
      gradients.emplace_back(lookup.gradient).rows = rows + first;
      first += lookup.ids();
      latest_ = std::max(latest_, lookup.latest);
    }
    if (device_.ReadOne(&flags_->any_wanted) != 0) new_rows_.Create(wanted_keys, rows, ids);
    sorted_ = SortTerms(scratch_, gradients, table_.dim(), store_.size() + new_rows_.count());
  }

  // In place of Commit.
  double SquaredNorm() {
    float* const squares = scratch_.Allocate<float>(sorted_.sums.run_count);
    double* const totals = scratch_.Allocate<double>(AddSquares::kTotals);
    ByLanes(sorted_.full_packs,
            [&](auto lanes) { device_.Launch(SquareRows<lanes>{EachRun<lanes>(), squares}); });
    device_.Launch(AddSquares{squares, sorted_.sums.run_count, totals});
    const std::vector<double> parts = device_.Read(totals, AddSquares::kTotals);
    const double total = std::accumulate(parts.begin(), parts.end(), 0.0);
    return std::isfinite(total) ? total : INFINITY;
  }

  void Commit(const Workers&) override {
    new_rows_.Commit();
    std::visit([this](const auto& rule) { Apply(rule); }, table_.NextRule(update_.learning_rate));
    TableCounters& counters = table_.counters_;
    ++counters.step;
    counters.clock = counters.clock.After(latest_);
    ++table_.version_;
    if (update_.outcome != nullptr && device_.ReadOne(&flags_->overflowed) != 0) {
      *update_.outcome = StepOutcome::kOverflowed;
    }
  }

 private:
  struct Flags {
    int32_t any_wanted, overflowed;
  };

  template <int kLanes>
  ForEachRun<kLanes> EachRun() const {
    GradientTransform transform = table_.options_.transform;
    transform.scale = update_.scale;
    return {sorted_.sums, store_.rows(), transform};
  }

  template <class Rule>
  void Apply(const Rule& rule) {
    const TableOptions& options = table_.options_;
    ByLanes(sorted_.full_packs, [&](auto lanes) {
      device_.Launch(UpdateRows<Rule, lanes>{
          EachRun<lanes>(), rule, options.constraint, update_.decays ? options.weight_decay : 0,
          update_.learning_rate, table_.changes_.base() != 0, &flags_->overflowed});
    });
  }

  DeviceTable& table_;
  const std::unique_lock<std::shared_mutex> lock_;
  const Update update_;
  Device& device_ = *table_.device_;
  const DeviceStore& store_ = *table_.store_;
  Scratch scratch_{device_};
  NewRows new_rows_{table_};
  Flags* flags_ = nullptr;
  int64_t latest_ = kNoTimestamp;
  SortedTerms sorted_;
};

std::unique_ptr<Table::Transaction> DeviceTable::BeginStep(const Update& update) {
  return std::make_unique<Step>(*this, update);
}

double DeviceTable::SquaredNorm(const std::vector<KeyGradient>& gradients, const Workers& workers) {
  Step step(*this, {this, &gradients, /*learning_rate=*/0});
  step.Prepare(workers);
  return step.SquaredNorm();
}

bool DeviceTable::IsFinite(const KeyGradient& lookup) const {
  if (!lookup.on_device) return mxrec::IsFinite(lookup.gradient, dim());
  Scratch scratch(*device_);
  BagGradient<float> gradient = lookup.gradient;
  gradient.reduction.bags = scratch.Upload(gradient.reduction.bags);
  if (gradient.stride == 0) gradient.stride = dim();
  int32_t* const not_finite = scratch.Filled<int32_t>(1, 0);
  ByLanes(
      HoldsFullPacks<float>(dim(), gradient.upstream) && gradient.stride % kFullPack<float> == 0,
      [&](auto lanes) { device_->Launch(CheckFinite<lanes>{gradient, dim(), not_finite}); });
  return device_->ReadOne(not_finite) == 0;
}

KeyGradient DeviceTable::OnHost(const KeyGradient& gradient, Owners& owners) const {
  if (!gradient.on_device) return gradient;
  return Copied(gradient, dim(), [&](const auto* array, int64_t size) {
    auto copy = device_->Read(array, size);
    const auto owner = std::make_shared<decltype(copy)>(std::move(copy));
    owners.push_back(owner);
    return owner->data();
  });
}

}  // namespace mxrec::gpu
