#include "cc/core/testing/tables.h"

namespace mxrec::testing {

TableOptions Options(int dim, const OptimizerTwin& optimizer) {
  TableOptions options;
  options.name = "items";
  options.dim = dim;
  options.optimizer = MakeOptimizer(optimizer.name, optimizer.settings);
  options.weight_decay = optimizer.weight_decay;
  return options;
}

KeyGradient Looked::Gradient() const {
  return {{batch.Reduce(), rows.data(), DataOrNull(winners), upstream.data()},
          batch.ids.data(),
          index_version};
}

Looked Look(const Table& table, Batch batch, LookupRequest request, const Workers& workers) {
  Looked looked;
  looked.out.assign(batch.bags() * table.dim(), NAN);
  looked.upstream.assign(looked.out.size(), 1);
  looked.rows.resize(batch.size());
  if (batch.mode == Mode::kMax) looked.winners.resize(looked.out.size());
  request.keys = batch.ids.data();
  request.reduction = batch.Reduce();
  looked.index_version = table.Lookup(
      request, {looked.out.data(), looked.rows.data(), DataOrNull(looked.winners)}, workers);
  looked.batch = std::move(batch);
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
         counters.inserted == other.counters.inserted;
}

Saved Save(const Table& table, const Workers& workers) {
  Saved saved;
  const auto allocate = [&](int64_t count, bool) {
    saved.keys.resize(count);
    saved.values.resize(count * table.dim());
    saved.state.resize(count * table.state_width());
    return ExportArrays{saved.keys.data(), saved.values.data(), DataOrNull(saved.state)};
  };
  saved.counters = table.Export({}, allocate, workers).counters;
  return saved;
}

void Load(Table& table, const Saved& saved, const Workers& workers) {
  const ImportArrays rows{saved.keys.data(), saved.values.data(), DataOrNull(saved.state)};
  table.Import({rows, static_cast<int64_t>(saved.keys.size()), saved.counters}, workers);
}

}  // namespace mxrec::testing
