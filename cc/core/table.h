// A collision-free embedding table for any int64 key, with its optimizer built in.
//
//   Table table(options);
//   const uint64_t epoch = table.Lookup({keys, reduction, ...}, {out, rows}, workers);
//   table.Apply({{{reduction, rows, nullptr, upstream}, keys, epoch}}, learning_rate, workers);
//
// Every method is thread-safe and atomic: it locks once, and if it throws the table is unchanged.
// No method keeps a pointer that it was given.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "cc/core/bag_gradient.h"
#include "cc/core/initializer.h"
#include "cc/core/optimizers.h"
#include "cc/core/pool.h"
#include "cc/core/row_store.h"

namespace mxrec {

struct TableOptions {
  std::string name;
  int dim = 1;
  int64_t capacity = kMaxRows;
  std::string capacity_argument;  // the setting to name when the table is full, if one applies
  std::optional<int64_t> padding_idx;
  std::vector<int64_t> padding_keys;
  Initializer initializer;
  uint64_t seed = 0;
  Optimizer optimizer = Sgd(Hyperparameters({}));
  float weight_decay = 0;
};

struct LookupRequest {
  const int64_t* keys = nullptr;
  Reduction<float> reduction;
  // Unpooled, bags hold one id each, and padding keys read their own rows.
  bool pooled = true;
  // What a key without a row reads: these dim values or, if null, its initial values.
  const float* default_row = nullptr;
  int64_t send_count = 0;  // if positive, the most distinct keys allowed
};

// The gradient of one lookup. Its row numbers are used only if no key has left since `epoch`.
struct KeyGradient {
  BagGradient<float> gradient;
  const int64_t* keys = nullptr;
  uint64_t epoch = 0;  // 0 is never current
};

// What a table counts, and saves beside its rows.
struct TableCounters {
  int64_t step = 0;
  uint64_t seed = 0;
  int64_t inserted = 0;
};

struct TableStats {
  int64_t keys;
  int64_t bytes;
  TableCounters counters;
};

// `count` keys, with dim values and state_width() floats of optimizer state each. `state` may be
// null: it is then left out of an export, and starts afresh in an import.
template <class Key, class Float>
struct TableArrays {
  Key* keys;
  Float* values;
  Float* state;
};
using ExportArrays = TableArrays<int64_t, float>;
using ImportArrays = TableArrays<const int64_t, const float>;

class Table {
 public:
  explicit Table(TableOptions options);

  const std::string& name() const { return options_.name; }
  int dim() const { return options_.dim; }
  const char* optimizer_name() const { return layout_.name; }
  int state_width() const { return layout_.vectors * dim() + layout_.scalars; }
  TableStats stats() const;

  // Changes nothing. Returns the epoch in which outputs.rows holds.
  uint64_t Lookup(const LookupRequest& request, const PoolOutputs<float>& outputs,
                  const Workers& workers) const;

  // One optimizer step: creates the missing rows, sums each row's gradients, updates it once.
  void Apply(const std::vector<KeyGradient>& gradients, float learning_rate,
             const Workers& workers);

  // Sets values, and keeps the optimizer state of keys that have a row. A repeated key takes its
  // last values; padding_idx is passed over.
  void Assign(const int64_t* keys, int64_t count, const float* values, const Workers& workers);
  void Remove(const int64_t* keys, int64_t count);

  // Writes every row, in row order, to arrays from allocate(count).
  TableCounters Export(const std::function<ExportArrays(int64_t)>& allocate,
                       const Workers& workers) const;
  // Replaces the whole state.
  void Import(const ImportArrays& arrays, int64_t count, const TableCounters& counters,
              const Workers& workers);

 private:
  struct Layout {
    const char* name;
    int vectors, scalars;
    std::vector<float> initial_state;
  };
  class NewRows;

  std::shared_lock<std::shared_mutex> ReadLock() const;
  std::unique_lock<std::shared_mutex> WriteLock();

  std::unique_ptr<RowStore> NewStore() const;
  bool IsPaddingKey(int64_t key) const {
    return padding_keys_ && padding_keys_->Find(key) != kNoRow;
  }
  bool Resolve(const LookupRequest& request, Resolving<float>& range) const;
  void CheckSendCount(const LookupRequest& request) const;
  [[noreturn]] void FailFull(int64_t needed) const;
  void WriteState(const RowStore& store, Row row, const float* state) const;

  const TableOptions options_;
  const Layout layout_;
  const std::unique_ptr<const KeyIndex> padding_keys_;

  // A writer holds `turnstile_` while it waits, so that a stream of readers cannot starve it.
  mutable std::mutex turnstile_;
  mutable std::shared_mutex mutex_;  // guards all that follows
  std::unique_ptr<RowStore> store_;
  TableCounters counters_;
  uint64_t epoch_ = 1;
};

}  // namespace mxrec
