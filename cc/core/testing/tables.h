// Calls on a Table, with arrays that own themselves.
#pragma once

#include <vector>

#include "cc/core/table/table.h"
#include "cc/core/testing/batch.h"
#include "cc/core/testing/optimizer_twin.h"

namespace mxrec::testing {

// A table named "items" whose rows start at zero.
TableOptions Options(int dim, const OptimizerTwin& optimizer = {"sgd"});

// A lookup, and all that its gradient needs.
struct Looked {
  // Borrows this object's arrays.
  KeyGradient Gradient() const;

  Batch batch;
  std::vector<float> out;
  std::vector<Row> rows;
  std::vector<int32_t> winners;
  uint64_t index_version = 0;
  std::vector<float> upstream;  // ones, until the test sets it
};

// The keys and the reduction of `request` are taken from `batch`.
Looked Look(const Table& table, Batch batch, LookupRequest request = {},
            const Workers& workers = {});
std::vector<float> Read(const Table& table, std::vector<int64_t> keys);
// A step of this table alone.
StepOutcome Apply(Table& table, const std::vector<KeyGradient>& gradients, float rate = 1,
                  const Workers& workers = {});
// A lookup and a step. `upstream` is [keys, dim].
void Train(Table& table, std::vector<int64_t> keys, std::vector<float> upstream, float rate = 1,
           const Workers& workers = {});
void Assign(Table& table, const std::vector<int64_t>& keys, const std::vector<float>& values);
void Remove(Table& table, const std::vector<int64_t>& keys);

// A table's whole state.
struct Saved {
  bool operator==(const Saved& other) const;

  std::vector<int64_t> keys;
  std::vector<float> values;
  std::vector<float> state = {};  // empty to import none
  TableCounters counters = {};
};

Saved Save(const Table& table, const Workers& workers = {});
void Load(Table& table, const Saved& saved, const Workers& workers = {});

}  // namespace mxrec::testing
