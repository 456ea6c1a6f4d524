// Table: construction, locking, and what its other files share.
#include "cc/core/table/table.h"

#include <algorithm>

#include "cc/core/base/error.h"
#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

TableOptions Checked(TableOptions options) {
  if (options.dim < 1 || options.dim > kMaxTableDim) {
    FailInvalid("Table '", options.name, "' has dim ", options.dim, ". Use 1 to ", kMaxTableDim,
                ".");
  }
  if (options.count_weight == 0 || options.eviction_threshold.value_or(0) < 0 ||
      (!options.ssd_folders.empty() && options.ram_rows < 1)) {
    FailInvalid("Table '", options.name, "' needs a positive faae_coefficient, an ",
                "eviction_threshold of at least 0, and rows in RAM beside any on disk.");
  }
  options.capacity = std::min(options.capacity, kMaxRows);
  options.ram_rows = std::min(options.ram_rows, kMaxRows);
  return options;
}

}  // namespace

Table::Table(TableOptions options)
    : options_(Checked(std::move(options))),
      layout_(dim(), options_.optimizer),
      padding_(options_.padding_idx, options_.padding_keys, options_.masks_zero),
      store_(NewStore(options_.eviction_threshold.has_value())) {
  counters_.seed = options_.seed;
  ActiveKernels();  // A bad MXREC_ISA fails here, not in the middle of an update.
}

std::unique_ptr<RowStore> Table::NewStore(bool timed) const {
  return std::make_unique<RowStore>(layout_.floats(), layout_.scalars(), timed,
                                    DiskOptions{options_.ssd_folders, options_.ram_rows, name()});
}

std::shared_lock<std::shared_mutex> Table::ReadLock() const {
  const std::lock_guard turn(turnstile_);
  return std::shared_lock(mutex_);
}

std::unique_lock<std::shared_mutex> Table::WriteLock() const {
  const std::lock_guard turn(turnstile_);
  return std::unique_lock(mutex_);
}

TableStats Table::stats() const {
  const auto lock = ReadLock();
  TableStats stats{};
  stats.keys = store_->size();
  stats.pending_keys = pending_.size();
  stats.bytes = store_->bytes() + pending_.bytes() + changes_.bytes();
  if (const RowCache* const cache = store_->cache()) {
    stats.disk_keys = cache->disk_rows();
    stats.disk_bytes = cache->disk_bytes();
  }
  stats.misses = misses_;
  stats.reads = reads_;
  stats.missed = missed_;
  stats.looked_up = looked_up_;
  stats.counters = counters_;
  stats.version = version_;
  stats.delta_base = changes_.base();
  return stats;
}

void Table::FailFull(int64_t needed) const {
  if (options_.capacity_argument.empty() || options_.capacity == kMaxRows) {
    Fail(Error::Code::kResourceExhausted, "Table '", name(), "' would need ", needed,
         " rows, but one rank holds at most ", options_.capacity, ". Split it, or remove keys.");
  }
  Fail(Error::Code::kResourceExhausted, "Table '", name(),
       "' is full: ", options_.capacity_argument, "=", options_.capacity, ", and this call needs ",
       needed, " rows. Raise that size, leave it out for a growing table, or remove keys.");
}

}  // namespace mxrec
