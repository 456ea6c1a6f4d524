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
  if (options.halving_period < 1) FailInvalid("Table '", options.name, "' needs a halving_period.");
  options.capacity = std::min(options.capacity, kMaxRows);
  options.ram_rows = std::min(options.ram_rows, kMaxRows);
  return options;
}

}  // namespace

Table::Table(TableOptions options)
    : options_(Checked(std::move(options))),
      layout_(dim(), options_.optimizer, options_.row_type),
      bare_layout_(dim(), Sgd(Hyperparameters({})), options_.row_type),
      padding_(options_.padding_idx, options_.padding_keys, options_.masks_zero),
      rows_only_(options_.rows_only),
      store_(NewStore(options_.eviction_threshold.has_value())) {
  counters_.seed = options_.seed;
  counters_.usage.policy = options_.when_full;
  ActiveKernels();  // A bad MXREC_ISA fails here, not in the middle of an update.
}

std::unique_ptr<RowStore> Table::NewStore(bool timed) const {
  return std::make_unique<RowStore>(stored().floats(), stored().scalars(), timed, evicts(),
                                    DiskOptions{options_.ssd_folders, options_.ram_rows, name()});
}

void Table::MakeRoomForTimes() {
  if (!store_->timed() && store_->end() == 0) store_ = NewStore(true);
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
  stats.bytes = store_->bytes() + pending_.bytes() + changes_.bytes() + queue_.bytes() +
                marks_.size() * sizeof(uint64_t);
  if (const RowCache* const cache = store_->cache()) {
    stats.disk_keys = cache->disk_rows();
    stats.disk_bytes = cache->disk_bytes();
  }
  stats.misses = misses_;
  stats.reads = reads_;
  stats.missed = missed_;
  stats.looked_up = looked_up_;
  stats.left_out = left_out_;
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
       needed,
       " rows. Raise that size, leave it out for a growing table, or remove keys. "
       "With when_full='lru' or 'lfu', it makes room by itself.");
}

void Table::FailCrowded(int64_t needed) const {
  Fail(Error::Code::kResourceExhausted, "Table '", name(), "' has ", options_.capacity_argument,
       "=", options_.capacity, ", but this call needs at least ", needed,
       " rows at once, as it evicts none of its own keys and no padding key. Raise that size, or "
       "use a smaller batch.");
}

void Table::RequireScores(const char* call) const {
  if (evicts()) return;
  FailInvalid("Table '", name(), "' keeps no scores, which ", call, " needs. Create it with ",
              "when_full='lru' or 'lfu'.");
}

void Table::RequireState(const char* to) const {
  if (!rows_only_) return;
  Fail(Error::Code::kFailedPrecondition, "Table '", name(), "' was restored with rows_only=True, ",
       "so it has no optimizer state and cannot ", to, ". Call restore_checkpoint without ",
       "rows_only first.");
}

void Table::CheckRange(const float* values, int64_t rows) const {
  if (const std::optional<float> value = layout_.FindTooLarge(values, rows)) {
    FailInvalid("Table '", name(), "' has row_dtype='", NameOf(options_.row_type),
                "', which cannot hold the value ", *value, ". Use a type with a wider range.");
  }
}

void Table::Initialize(int64_t key, void* stored) const {
  float wide[kMaxTableDim];
  float* const values = layout_.narrow() ? wide : static_cast<float*>(stored);
  options_.initializer.Fill(counters_.seed, key, dim(), values);
  if (layout_.narrow()) layout_.WriteValues(values, stored);
}

}  // namespace mxrec
