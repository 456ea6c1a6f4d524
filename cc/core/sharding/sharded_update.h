// A step of tables that are spread over ranks: each rank sends every key's gradient to its owner,
// which averages them over the ranks and updates each row once.
#pragma once

#include <vector>

#include "cc/core/sharding/message_buffer.h"
#include "cc/core/sharding/routing_plan.h"
#include "cc/core/training/step.h"

namespace mxrec {

struct TableStep : TableGradient {
  bool replicated = false;  // every rank holds every key, so every rank gets every gradient
  const KeptRoutes* kept = nullptr;
  bool half_width = false;  // see WireBytes
};

// Takes the tickets' gradients from their ledgers, and returns a message for each rank, which has a
// GradientMessage for each table. If a table had one lookup and its routing plan was kept, the keys
// are left out, since their owners have them. Defined in send_gradients.cc.
SendBuffer SendGradients(const std::vector<TableStep>& steps, const StepContext& context, int ranks,
                         const AllocateMessage& allocate, const Workers& workers);

// The two functions that follow are defined in apply_gradients.cc.

// A table skips the step if its gradient was not finite on any rank. An update that overflows is
// known only to its row's owner, and spares that row alone, so the ranks stay in step.
std::vector<StepOutcome> ApplyGradients(const std::vector<TableStep>& steps,
                                        const RecvBuffer& received, const Workers& workers,
                                        const BeforeCommit& before_commit = {});

// Returns the squared norms of what ApplyGradients would apply on this rank. See gradient_norm.h.
std::vector<double> SquaredNorms(const std::vector<TableStep>& steps, const RecvBuffer& received,
                                 const Workers& workers);

}  // namespace mxrec
