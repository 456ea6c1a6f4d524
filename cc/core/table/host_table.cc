// HostTable: construction, and what its other files share.
#include "cc/core/table/host_table.h"

#include "cc/core/table/snapshot.h"

namespace mxrec {

HostTable::HostTable(TableOptions options)
    : Table(std::move(options)), store_(NewStore(options_.eviction_threshold.has_value())) {}

HostTable::~HostTable() = default;

std::unique_ptr<Table> HostTable::Another(TableOptions options) const {
  return std::make_unique<HostTable>(std::move(options));
}

std::unique_ptr<RowStore> HostTable::NewStore(bool timed) const {
  return std::make_unique<RowStore>(stored().floats(), stored().scalars(), timed, scored(),
                                    DiskOptions{options_.ssd_folders, options_.ram_rows, name()});
}

void HostTable::MakeRoomForTimes() {
  if (!store_->timed() && store_->end() == 0) store_ = NewStore(true);
}

void HostTable::CountRows(TableStats& stats) const {
  stats.keys = store_->size();
  stats.pending_keys = pending_.size();
  stats.bytes = store_->bytes() + pending_.bytes() + changes_.bytes() + queue_.bytes() +
                marks_.size() * sizeof(uint64_t);
  {
    const std::lock_guard draws(draws_mutex_);
    for (const auto& [power, sampler] : samplers_) stats.bytes += sampler.bytes();
  }
  if (const RowCache* const cache = store_->cache()) {
    stats.disk_keys = cache->disk_rows();
    stats.disk_bytes = cache->disk_bytes();
  }
  stats.misses = misses_;
  stats.reads = reads_;
  stats.missed = missed_;
  stats.looked_up = looked_up_;
}

void HostTable::FailCrowded(int64_t needed) const {
  Fail(Error::Code::kResourceExhausted, "Table '", name(), "' has ", options_.capacity_argument,
       "=", options_.capacity, ", but this call needs at least ", needed,
       " rows at once, as it evicts none of its own keys and no padding key. Raise that size, or "
       "use a smaller batch.");
}

void HostTable::CheckRange(const float* values, int64_t rows) const {
  if (const std::optional<float> value = bare_layout_.FindTooLarge(values, rows)) {
    FailInvalid("Table '", name(), "' has row_dtype='", NameOf(options_.row_type),
                "', which cannot hold the value ", *value, ". Use a type with a wider range.");
  }
}

void HostTable::Initialize(int64_t key, void* stored) const {
  float wide[kMaxTableDim];
  float* const values = bare_layout_.half_width() ? wide : static_cast<float*>(stored);
  options_.initializer.Fill(counters_.seed, key, dim(), values);
  if (const float scale = counters_.decay.initial_scale;
      scale != 1 && !padding_.IsPaddingKey(key)) {
    for (int d = 0; d < dim(); ++d) values[d] *= scale;
  }
  if (bare_layout_.half_width()) bare_layout_.WriteValues(values, stored);
}

}  // namespace mxrec
