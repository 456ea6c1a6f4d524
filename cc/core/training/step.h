// One optimizer step of several tables, from the tickets that Keras passed to the optimizer.
#pragma once

#include <vector>

#include "cc/core/training/ledger.h"

namespace mxrec {

// A table's gradient in one step, as a sum of its ledger's tickets, and how to apply it.
struct TableGradient {
  Ledger* ledger;
  const float* tickets;
  float learning_rate;
  bool decays = true;     // as in Table::Update
  float scale = 1;        // as in Table::Update; the step is skipped if it is not finite
  bool measured = false;  // whether SquaredNorms computes its norm
  float clip_value = 0;   // as in Table::Update
};

// Applies the pending gradients that the tickets stand for, and drops them from their ledgers. The
// ledgers must be distinct. If it throws, no table has changed and the gradients are still pending.
std::vector<StepOutcome> StepTables(const std::vector<TableGradient>& tables,
                                    const StepContext& context, const Workers& workers);

// Steps each table by gradients that the caller has matched already, perhaps on other ranks. It
// does not read the tickets.
std::vector<StepOutcome> ApplyMatched(const std::vector<TableGradient>& tables,
                                      const std::vector<MatchedGradients>& matched,
                                      const Workers& workers,
                                      const BeforeCommit& before_commit = {});

}  // namespace mxrec
