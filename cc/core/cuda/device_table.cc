// DeviceTable: construction, and what its other files share.
#include "cc/core/cuda/device_table.h"

#include <algorithm>

namespace mxrec::gpu {
namespace {

TableOptions Supported(TableOptions options) {
  const std::pair<const char*, bool> refused[] = {
      {"row_dtype", options.row_type != RowType::kFloat32},
      {"when_full", options.when_full != WhenFull::kError},
      {"keep_strings", options.keeps_strings},
      {"ssd_data_path", !options.ssd_folders.empty()},
      {"access_threshold", options.access_threshold > 0},
      {"eviction_threshold", options.eviction_threshold.has_value()}};
  for (const auto& [option, is_set] : refused) {
    if (is_set)
      FailInvalid("Table '", options.name, "' is on a GPU, and cannot have ", option, ".");
  }
  return options;
}

PaddingView PaddingOf(const TableOptions& options, Scratch& memory) {
  std::vector<int64_t> keys = options.padding_keys;
  std::sort(keys.begin(), keys.end());
  return {options.padding_idx.has_value(), options.masks_zero, options.padding_idx.value_or(0),
          memory.Upload(keys), static_cast<int64_t>(keys.size())};
}

}  // namespace

DeviceTable::DeviceTable(TableOptions options, std::shared_ptr<Device> device)
    : Table(Supported(std::move(options))),
      device_(std::move(device)),
      zeros_(constants_.Filled<float>(dim(), 0)),
      quantiles_(constants_.Upload(options_.initializer.Tabulated())),
      initial_state_(constants_.Upload(layout_.initial_state(), state_width())),
      device_padding_(PaddingOf(options_, constants_)),
      tallies_(constants_.Filled<Tally>(Tally::kCount, 0)),
      store_(std::make_unique<DeviceStore>(*device_, dim(), stored(), options_.capacity)) {}

std::unique_ptr<Table> DeviceTable::Another(TableOptions options) const {
  return std::make_unique<DeviceTable>(std::move(options), device_);
}

void DeviceTable::CountRows(TableStats& stats) const {
  stats.keys = store_->size();
  stats.bytes = store_->bytes() + changes_.bytes();
  for (const Tally& tally : device_->Read(tallies_, Tally::kCount)) {
    stats.looked_up -= tally.unread;
    stats.missed += tally.missed;
  }
  stats.looked_up += ids_;
}

bool DeviceTable::SwapRows(Table& staged) {
  DeviceTable* const other = dynamic_cast<DeviceTable*>(&staged);
  if (other == nullptr || other->device_ != device_) return false;
  store_.swap(other->store_);
  return true;
}

// The log holds the keys that were removed, and the store marks the rows that were written.
void DeviceTable::RestartChanges(int64_t base) {
  changes_.Restart(base);
  if (base != 0) store_->ForgetChanges();
}

void DeviceTable::NewRows::Create(const int64_t* keys, Row* rows, int64_t ids, int64_t leaving) {
  Device& device = *table_.device_;
  DeviceStore& store = *table_.store_;
  Scratch scratch(device);
  const WantedKeys wanted(scratch, keys, rows, ids);
  const int64_t needed = store.size() + wanted.distinct;
  if (needed - leaving > table_.options_.capacity) table_.FailFull(needed - leaving);
  if (needed > kMaxRows) table_.FailFull(needed);
  try {
    store.Reserve(wanted.distinct);
  } catch (const Error& error) {
    Fail(error.code(), "Table '", table_.name(), "' cannot grow from ", store.size(), " to ",
         needed, " rows. ", error.what());
  }
  count_ = wanted.distinct;
  if (count_ == 0) return;
  const Row first = store.size();
  device.Launch(NumberRows{wanted.ids, store.rows(), first});
  device.Launch(InitializeRows{{store.rows(), count_}, first, table_.initial()});
}

void DeviceTable::NewRows::Commit() {
  table_.store_->Append(count_);
  table_.counters_.inserted += std::exchange(count_, 0);
}

}  // namespace mxrec::gpu
