#include "cc/core/training/gradient_norm.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/kernels/kernels.h"
#include "cc/core/pooling/row_sums.h"

namespace mxrec {
namespace {

// Returns the squared norm of some lookups' gradients, summed by key. It reads no row, so it works
// for the keys of any rank. Unlike Table::SquaredNorm, it counts keys that await admission and
// leaves out the regularizer.
double SquaredNormByKey(const Table& table, const std::vector<KeyGradient>& lookups,
                        const Workers& workers) {
  const int64_t ids = CheckedIdCount(CountIds(lookups));
  const Buffer<int64_t> keys = Uninitialized<int64_t>(ids), distinct = Uninitialized<int64_t>(ids);
  int64_t* end = keys.get();
  for (const KeyGradient& lookup : lookups) end = std::copy_n(lookup.keys, lookup.ids(), end);
  const Buffer<Row> numbers = Uninitialized<Row>(ids);
  const int64_t count = NumberKeys(keys.get(), ids, numbers.get(), distinct.get(), workers);

  std::vector<BagGradient<float>> gradients;
  Row* own = numbers.get();
  for (const KeyGradient& lookup : lookups) {
    for (int64_t i = 0; table.padding().any() && i < lookup.ids(); ++i) {
      if (lookup.gradient.rows[i] == kLeftOut || table.padding().TakesNoGradient(lookup.keys[i])) {
        own[i] = kLeftOut;
      }
    }
    gradients.emplace_back(lookup.gradient).rows = std::exchange(own, own + lookup.ids());
  }

  RowSums sums(gradients, table.dim(), count, workers);
  SquareSum total;
  workers.For(sums.parts(),
              [&](int64_t part) { sums.Sum(part, [&](const Terms& each) { total.Add({each}); }); });
  return total.value();
}

}  // namespace

std::vector<double> SquaredNorms(const std::vector<TableGradient>& tables,
                                 const StepContext& context, const Workers& workers) {
  std::vector<MatchedGradients> matched;
  for (const TableGradient& table : tables) {
    const auto lock = table.ledger->Lock();
    matched.push_back(table.ledger->Match(table.tickets, context));
  }
  return SquaredNormsOfMatched(tables, matched, workers);
}

std::vector<double> SquaredNormsOfMatched(const std::vector<TableGradient>& tables,
                                          const std::vector<MatchedGradients>& matched,
                                          const Workers& workers) {
  std::vector<double> squares(tables.size());
  const auto ids = [&](int64_t i) {
    return tables[i].measured ? CountIds(matched[i].gradients) : 0;
  };
  workers.Share(tables.size(), ids, [&](int64_t i, const Workers& own) {
    if (!tables[i].measured || matched[i].outcome != StepOutcome::kApplied) return;
    squares[i] = tables[i].ledger->table().SquaredNorm(matched[i].gradients, own);
  });
  return squares;
}

void CopyWithNorm(const Ledger& ledger, const float* ticket, float* copy, const Workers& workers) {
  std::copy_n(ticket, kTicketSize, copy);
  if (!ActiveKernels().all_finite(ticket, kTicketSize)) return;
  const auto lock = ledger.Lock();
  const auto weighted = ledger.Find(ticket);
  if (!weighted || weighted->empty()) return;
  const Table& table = ledger.table();
  std::vector<KeyGradient> gradients;
  Owners owners;
  double code_squares = 0;
  for (const auto& [slot, entry, weight] : *weighted) {
    ScaleGradient(gradients.emplace_back(entry->gradient).gradient, weight, table.dim(), owners);
    code_squares += SquaredNormOfCode(copy, slot);
    WriteNorm(copy, slot, 0);
  }
  // The first slot carries all of the norm that the codes do not.
  const double rest = SquaredNormByKey(table, gradients, workers) - code_squares;
  WriteNorm(copy, weighted->front().slot, rest > 0 ? std::sqrt(rest) : 0);
}

void CopyWithUnknownNorm(const Ledger& ledger, const float* ticket, float* copy) {
  std::copy_n(ticket, kTicketSize, copy);
  if (!ActiveKernels().all_finite(ticket, kTicketSize)) return;
  const auto lock = ledger.Lock();
  ledger.CheckUnclipped(ticket);
  for (const auto& [slot, entry] : ledger.entries()) WriteUnknownNorm(copy, slot);
}

}  // namespace mxrec
