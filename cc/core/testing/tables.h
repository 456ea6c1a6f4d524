// Calls on a Table, with arrays that own themselves.
#pragma once

#include <map>
#include <vector>

#include "cc/core/table/host_table.h"
#include "cc/core/testing/batch.h"
#include "cc/core/testing/optimizer_twin.h"

namespace mxrec::testing {

// A table named "items" whose rows start at zero.
TableOptions Options(int dim, const OptimizerTwin& optimizer = {"sgd"});
// The same table, with all but `ram_rows` rows in the test's scratch folder.
TableOptions OnDisk(TableOptions options, int64_t ram_rows);

// A lookup, and all that its gradient needs.
struct Looked {
  // With room for the outputs of a lookup that has yet to be made.
  static Looked Before(Batch batch, int dim);
  // These two borrow this object's arrays.
  PoolOutputs<float> Outputs() { return {out.data(), rows.data(), DataOrNull(winners)}; }
  KeyGradient Gradient() const;

  Batch batch;
  std::vector<float> out;
  std::vector<Row> rows;
  std::vector<int32_t> winners;
  uint64_t index_version = 0;
  std::vector<float> upstream;  // ones, until the test sets it
  std::vector<int64_t> times;   // none, until the test sets one for each id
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

// A table's whole state, or a piece of it.
struct Saved {
  bool operator==(const Saved& other) const;
  // Borrows this object's arrays.
  SavedPiece Piece(bool delta) const;

  std::vector<int64_t> keys;
  std::vector<float> values;
  std::vector<float> state = {};  // empty to import none
  TableCounters counters = {};
  std::vector<int64_t> times = {};
  std::vector<PendingKeys::Entry> pending = {};
  std::vector<int64_t> removed = {};
  int64_t next = 0;
  std::vector<int64_t> scores = {};
};

Saved Save(const Table& table, const Workers& workers = {}, const ExportRange& range = {});
// The next piece of the table's snapshot.
Saved ReadSnapshot(Table& table, int64_t checkpoint, int64_t max_bytes = INT64_MAX);
// Saves a full checkpoint, of which it keeps nothing, so that a delta can follow.
void StartDeltas(Table& table, int64_t checkpoint = 1);
// Saves a delta in one piece.
Saved SaveDelta(Table& table);
void Load(Table& table, const Saved& saved, const Workers& workers = {});

// What a table holds, by key and so in no order of its own.
struct Contents {
  std::map<int64_t, Numbers> rows;     // values, state and, if the table keeps them, time and usage
  std::map<int64_t, Numbers> pending;  // count and time
};
Contents ContentsOf(const Table& table);

}  // namespace mxrec::testing
