#include "cc/core/testing/tables.h"

#include <algorithm>
#include <cstdlib>

namespace mxrec::testing {

TableOptions Options(int dim, const OptimizerTwin& optimizer) {
  TableOptions options;
  options.name = "items";
  options.dim = dim;
  options.optimizer = MakeOptimizer(optimizer.name, optimizer.settings);
  options.weight_decay = optimizer.weight_decay;
  return options;
}

TableOptions OnDisk(TableOptions options, int64_t ram_rows) {
  const char* const folder = std::getenv("TEST_TMPDIR");
  options.ssd_folders = {folder != nullptr ? folder : "/tmp"};
  options.ram_rows = ram_rows;
  return options;
}

Looked Looked::Before(Batch batch, int dim) {
  Looked looked;
  looked.out.assign(batch.bags() * dim, NAN);
  looked.upstream.assign(looked.out.size(), 1);
  looked.rows.resize(batch.size());
  if (batch.mode == Mode::kMax) looked.winners.resize(looked.out.size());
  looked.batch = std::move(batch);
  return looked;
}

KeyGradient Looked::Gradient() const {
  const auto latest = std::max_element(times.begin(), times.end());
  return {{batch.Reduce(), rows.data(), DataOrNull(winners), upstream.data()},
          batch.ids.data(),
          index_version,
          DataOrNull(times),
          times.empty() ? kNoTimestamp : *latest};
}

Looked Look(const Table& table, Batch batch, LookupRequest request, const Workers& workers) {
  Looked looked = Looked::Before(std::move(batch), table.dim());
  request.keys = looked.batch.ids.data();
  request.reduction = looked.batch.Reduce();
  looked.index_version = table.Lookup(request, looked.Outputs(), workers);
  return looked;
}

std::vector<float> Read(const Table& table, std::vector<int64_t> keys) {
  LookupRequest request;
  request.pooled = false;
  return Look(table, Batch::Unpooled(std::move(keys)), request).out;
}

StepOutcome Apply(Table& table, const std::vector<KeyGradient>& gradients, float rate,
                  const Workers& workers) {
  StepOutcome outcome = StepOutcome::kApplied;
  Table::ApplyAll({{&table, &gradients, rate, /*decays=*/true, &outcome}}, workers);
  return outcome;
}

void Train(Table& table, std::vector<int64_t> keys, std::vector<float> upstream, float rate,
           const Workers& workers) {
  LookupRequest request;
  request.pooled = false;
  Looked looked = Look(table, Batch::Unpooled(std::move(keys)), request, workers);
  looked.upstream = std::move(upstream);
  Apply(table, {looked.Gradient()}, rate, workers);
}

void Assign(Table& table, const std::vector<int64_t>& keys, const std::vector<float>& values) {
  table.Assign(keys.data(), keys.size(), values.data(), {});
}

void Remove(Table& table, const std::vector<int64_t>& keys) {
  table.Remove(keys.data(), keys.size());
}

bool Saved::operator==(const Saved& other) const {
  return keys == other.keys && values == other.values && state == other.state &&
         counters.step == other.counters.step && counters.seed == other.counters.seed &&
         counters.inserted == other.counters.inserted &&
         counters.decay.batch_ids == other.counters.decay.batch_ids &&
         counters.decay.initial_scale == other.counters.decay.initial_scale;
}

SavedPiece Saved::Piece(bool delta) const {
  const ImportArrays rows{keys.data(), values.data(), DataOrNull(state), DataOrNull(times),
                          DataOrNull(scores)};
  return {rows, static_cast<int64_t>(keys.size()), counters, pending, removed, delta};
}

static Saved Receive(const Table& table, const FunctionRef<Exported(const AllocateExport&)>& read) {
  Saved saved;
  const auto allocate = [&](int64_t count, bool timed) {
    saved.keys.resize(count);
    saved.values.resize(count * table.dim());
    saved.state.resize(count * table.state_width());
    saved.times.resize(timed ? count : 0);
    saved.scores.resize(table.options().when_full != WhenFull::kError ? count : 0);
    return ExportArrays{saved.keys.data(), saved.values.data(), DataOrNull(saved.state),
                        DataOrNull(saved.times), DataOrNull(saved.scores)};
  };
  Exported rest = read(allocate);
  saved.counters = rest.counters;
  saved.pending = std::move(rest.pending);
  saved.removed = std::move(rest.removed);
  saved.next = rest.next;
  return saved;
}

Saved Save(const Table& table, const Workers& workers, const ExportRange& range) {
  return Receive(table, [&](const AllocateExport& to) { return table.Export(range, to, workers); });
}

Saved ReadSnapshot(Table& table, int64_t checkpoint, int64_t max_bytes) {
  return Receive(table, [&](const AllocateExport& to) {
    return table.ReadSnapshot(checkpoint, max_bytes, to, {});
  });
}

void StartDeltas(Table& table, int64_t checkpoint) {
  table.BeginSnapshot({checkpoint});
  table.EndSnapshot(checkpoint, /*saved=*/true);
}

Saved SaveDelta(Table& table) {
  const int64_t checkpoint = table.stats().delta_base + 1;
  table.BeginSnapshot({checkpoint, /*delta=*/true});
  Saved saved = ReadSnapshot(table, checkpoint);
  table.EndSnapshot(checkpoint, /*saved=*/true);
  return saved;
}

void Load(Table& table, const Saved& saved, const Workers& workers) {
  table.Import(saved.Piece(/*delta=*/false), workers);
}

Contents ContentsOf(const Table& table) {
  const Saved saved = Save(table);
  Contents contents;
  for (size_t i = 0; i < saved.keys.size(); ++i) {
    const auto row = std::back_inserter(contents.rows[saved.keys[i]]);
    std::copy_n(saved.values.begin() + i * table.dim(), table.dim(), row);
    std::copy_n(saved.state.begin() + i * table.state_width(), table.state_width(), row);
    if (!saved.times.empty()) contents.rows[saved.keys[i]].push_back(saved.times[i]);
    if (saved.scores.empty()) continue;
    contents.rows[saved.keys[i]].push_back(saved.counters.usage.Usage(saved.scores[i]));
  }
  for (const PendingKeys::Entry& entry : saved.pending) {
    contents.pending[int64_t{entry.key}] = {1.0 * entry.count, 1.0 * entry.time};
  }
  return contents;
}

}  // namespace mxrec::testing
