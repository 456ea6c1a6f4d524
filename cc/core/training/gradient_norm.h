// The norms of pending gradients, for clipping. Every function here leaves the gradients pending,
// and is thread-safe.
#pragma once

#include <vector>

#include "cc/core/training/step.h"

namespace mxrec {

// Returns Table::SquaredNorm of each gradient that is `measured`. The result is 0 for the others,
// and for a step that would be skipped. While an optimizer accumulates, a call notes the loss scale
// as StepTables would.
std::vector<double> SquaredNorms(const std::vector<TableGradient>& tables,
                                 const StepContext& context, const Workers& workers);
// The same, for gradients that the caller has matched already. It does not read the tickets.
std::vector<double> SquaredNormsOfMatched(const std::vector<TableGradient>& tables,
                                          const std::vector<MatchedGradients>& matched,
                                          const Workers& workers);

// Copies a sum of tickets, and gives the copy the L2 norm of the gradient that it stands for. Code
// that clips gradients by a norm then scales the copy by the right factor. If the gradient is no
// longer pending, the ticket is copied unchanged.
void CopyWithNorm(const Ledger& ledger, const float* ticket, float* copy, const Workers& workers);

// Copies a sum of tickets whose norm cannot be known. A step refuses the copy after any clipping,
// but still accepts it after a plain rescaling.
void CopyWithUnknownNorm(const Ledger& ledger, const float* ticket, float* copy);

}  // namespace mxrec
