// Table: construction, locking, lookups, and whole-table reads and writes. Training and assignment,
// which create rows, are in table_update.cc.
#include "cc/core/table.h"

#include <algorithm>

#include "cc/core/error.h"
#include "cc/core/kernels.h"

namespace mxrec {
namespace {

TableOptions Checked(TableOptions options) {
  if (options.dim < 1 || options.dim > kMaxTableDim) {
    FailInvalid("Table '", options.name, "' has dim ", options.dim, ". Use 1 to ", kMaxTableDim,
                ".");
  }
  options.capacity = std::min(options.capacity, kMaxRows);
  return options;
}

std::unique_ptr<const KeyIndex> SetOf(const std::vector<int64_t>& keys) {
  if (keys.empty()) return nullptr;
  auto set = std::make_unique<KeyIndex>();
  for (const int64_t key : keys) {
    if (set->Find(key) == kNoRow) set->Insert(key, 0);
  }
  return set;
}

}  // namespace

Table::Table(TableOptions options)
    : options_(Checked(std::move(options))),
      layout_(std::visit(
          [this](const auto& rule) {
            Layout layout{rule.kName, rule.kVectors, rule.kScalars, {}};
            for (int slot = 0; slot < rule.kVectors + rule.kScalars; ++slot) {
              layout.initial_state.insert(layout.initial_state.end(),
                                          slot < rule.kVectors ? dim() : 1, rule.Initial(slot));
            }
            return layout;
          },
          options_.optimizer)),
      padding_keys_(SetOf(options_.padding_keys)),
      store_(NewStore()) {
  counters_.seed = options_.seed;
  ActiveKernels();  // A bad MXREC_ISA fails here, not in the middle of an update.
}

std::unique_ptr<RowStore> Table::NewStore() const {
  return std::make_unique<RowStore>(dim() * (1 + layout_.vectors), layout_.scalars);
}

std::shared_lock<std::shared_mutex> Table::ReadLock() const {
  const std::lock_guard turn(turnstile_);
  return std::shared_lock(mutex_);
}

std::unique_lock<std::shared_mutex> Table::WriteLock() {
  const std::lock_guard turn(turnstile_);
  return std::unique_lock(mutex_);
}

TableStats Table::stats() const {
  const auto lock = ReadLock();
  return {store_->size(), store_->bytes(), counters_};
}

uint64_t Table::Lookup(const LookupRequest& request, const PoolOutputs<float>& outputs,
                       const Workers& workers) const {
  CheckSendCount(request);
  const auto lock = ReadLock();
  Pool<float>(
      request.reduction, dim(), [&](Resolving<float>& range) { return Resolve(request, range); },
      outputs, workers);
  return epoch_;
}

bool Table::Resolve(const LookupRequest& request, Resolving<float>& range) const {
  const int64_t* const keys = request.keys + range.begin;
  const int64_t size = range.size;
  Row* const rows = range.rows;
  const float** const addresses = range.addresses;
  const SlabArray::View floats = store_->floats();
  store_->index().FindMany(keys, size, rows);

  int64_t missing = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (rows[i] == kNoRow) {
      missing += keys[i] != options_.padding_idx;
      addresses[i] = nullptr;
    } else {
      addresses[i] = floats.At<float>(rows[i]);
    }
  }
  if (missing == 0 && !padding_keys_ && !options_.padding_idx) return false;

  if (request.default_row == nullptr || padding_keys_) {
    range.made_up = Uninitialized<float>(missing * dim());
  }
  float* made_up = range.made_up.get();
  bool gaps = false;
  for (int64_t i = 0; i < size; ++i) {
    const bool padding_key = IsPaddingKey(keys[i]);
    if (keys[i] == options_.padding_idx || (padding_key && request.pooled)) {
      addresses[i] = nullptr;
      rows[i] = kLeftOut;
      gaps = true;
      continue;
    }
    if (rows[i] == kNoRow && request.default_row != nullptr && !padding_key) {
      addresses[i] = request.default_row;
    } else if (rows[i] == kNoRow) {
      options_.initializer.Fill(counters_.seed, keys[i], dim(), made_up);
      addresses[i] = std::exchange(made_up, made_up + dim());
    }
    if (padding_key) rows[i] = kLeftOut;
  }
  return gaps;
}

void Table::CheckSendCount(const LookupRequest& request) const {
  const int64_t ids = request.reduction.bags.ids();
  if (request.send_count <= 0 || ids <= request.send_count) return;
  std::vector<int64_t> sent;
  sent.reserve(ids);
  std::copy_if(request.keys, request.keys + ids, std::back_inserter(sent), [&](int64_t key) {
    return key != options_.padding_idx && !(request.pooled && IsPaddingKey(key));
  });
  if (const int64_t needed = CountDistinct(sent); needed > request.send_count) {
    FailInvalid("Table '", name(), "' has send_count=", request.send_count,
                ", but this lookup has ", needed, " distinct keys. Raise send_count to at least ",
                needed, ", or use mxrec.init(use_dynamic=True).");
  }
}

void Table::Remove(const int64_t* keys, int64_t count) {
  const auto lock = WriteLock();
  bool removed = false;
  for (int64_t i = 0; i < count; ++i) removed |= store_->Erase(keys[i]);
  epoch_ += removed;
}

void Table::FailFull(int64_t needed) const {
  if (options_.capacity_argument.empty() || options_.capacity == kMaxRows) {
    Fail(Error::Code::kResourceExhausted, "Table '", name(), "' would need ", needed,
         " rows, but one table holds at most ", options_.capacity, ". Split it, or remove keys.");
  }
  Fail(Error::Code::kResourceExhausted, "Table '", name(),
       "' is full: ", options_.capacity_argument, "=", options_.capacity, ", and this call needs ",
       needed, " rows. Raise ", options_.capacity_argument,
       ", leave it out for a growing table, or ", "remove keys.");
}

void Table::WriteState(const RowStore& store, Row row, const float* state) const {
  const int vector_floats = layout_.vectors * dim();
  std::copy_n(state, vector_floats, store.Floats(row) + dim());
  if (layout_.scalars > 0) std::copy_n(state + vector_floats, layout_.scalars, store.Scalars(row));
}

TableCounters Table::Export(const std::function<ExportArrays(int64_t)>& allocate,
                            const Workers& workers) const {
  const auto lock = ReadLock();
  std::vector<Row> rows;
  rows.reserve(store_->size());
  for (int64_t row = 0; row < store_->end(); ++row) {
    if (store_->IsLive(row)) rows.push_back(row);
  }
  const ExportArrays out = allocate(rows.size());
  workers.ForRanges(rows.size(), RowsPerTask(dim()), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float* const floats = store_->Floats(rows[i]);
      out.keys[i] = store_->Key(rows[i]);
      std::copy_n(floats, dim(), out.values + i * dim());
      if (out.state == nullptr) continue;
      float* const scalars =
          std::copy_n(floats + dim(), layout_.vectors * dim(), out.state + i * state_width());
      if (layout_.scalars > 0) std::copy_n(store_->Scalars(rows[i]), layout_.scalars, scalars);
    }
  });
  return counters_;
}

void Table::Import(const ImportArrays& arrays, int64_t count, const TableCounters& counters,
                   const Workers& workers) {
  if (counters.step < 0 || counters.step > int64_t{1} << 62) {
    Fail(Error::Code::kDataLoss, "The saved table '", name(), "' is damaged: its step count is ",
         counters.step, ".");
  }
  if (count > options_.capacity) FailFull(count);
  std::unique_ptr<RowStore> store = NewStore();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t key = arrays.keys[i];
    if (i + 16 < count) store->index().Prefetch(arrays.keys[i + 16]);
    if (key == options_.padding_idx) {
      FailInvalid("The saved table has a row for key ", key,
                  ", which is the padding_idx of table '", name(),
                  "'. Load it into a layer with the padding_idx that it was saved with.");
    }
    if (store->index().Find(key) != kNoRow) {
      Fail(Error::Code::kDataLoss, "The saved table '", name(), "' is damaged: key ", key,
           " appears twice.");
    }
    store->Insert(key);  // A new store numbers its rows 0, 1, 2...
  }
  workers.ForRanges(count, RowsPerTask(dim()), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      std::copy_n(arrays.values + i * dim(), dim(), store->Floats(i));
      WriteState(*store, i,
                 arrays.state ? arrays.state + i * state_width() : layout_.initial_state.data());
    }
  });

  const auto lock = WriteLock();
  store_.swap(store);
  counters_ = counters;
  ++epoch_;
}

}  // namespace mxrec
