#include "cc/core/training/step.h"

#include <cmath>

#include "cc/core/base/error.h"

namespace mxrec {

std::vector<StepOutcome> StepTables(const std::vector<TableGradient>& tables,
                                    const StepContext& context, const Workers& workers) {
  // Locks are taken in the order of their addresses, so that two steps cannot deadlock.
  std::map<Ledger*, std::unique_lock<std::mutex>> locks;
  for (const TableGradient& table : tables) locks[table.ledger];
  if (locks.size() < tables.size()) FailInvalid("A step names one table twice.");
  for (auto& [ledger, lock] : locks) lock = ledger->Lock();

  std::vector<MatchedGradients> matched;
  for (const TableGradient& table : tables) {
    matched.push_back(table.ledger->Match(table.tickets, context));
  }
  const std::vector<StepOutcome> outcomes = ApplyMatched(tables, matched, workers);
  for (size_t i = 0; i < tables.size(); ++i) tables[i].ledger->FinishStep(matched[i]);
  return outcomes;
}

std::vector<StepOutcome> ApplyMatched(const std::vector<TableGradient>& tables,
                                      const std::vector<MatchedGradients>& matched,
                                      const Workers& workers, const BeforeCommit& before_commit) {
  std::vector<Table::Update> updates;
  std::vector<StepOutcome> outcomes(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    const TableGradient& table = tables[i];
    outcomes[i] = matched[i].outcome;
    if (outcomes[i] != StepOutcome::kApplied) continue;
    if (!std::isfinite(table.scale)) {
      outcomes[i] = StepOutcome::kNotFinite;
      continue;
    }
    updates.push_back({&table.ledger->table(), &matched[i].gradients, table.learning_rate,
                       table.decays, &outcomes[i], table.scale, table.clip_value});
  }
  Table::ApplyAll(std::move(updates), workers, before_commit);
  for (size_t i = 0; i < tables.size(); ++i) tables[i].ledger->CountOutcome(outcomes[i]);
  return outcomes;
}

}  // namespace mxrec
