// A lookup of tables that are spread over ranks, in three parts with an exchange between each two:
//
//   Route        on the asking rank: each feature's distinct keys, bucketed by owner
//   Serve        on the owners: those keys' rows
//   PoolReplies  on the asking rank: pools the rows as they lie in the replies
#pragma once

#include <string>
#include <vector>

#include "cc/core/sharding/routing_plan.h"
#include "cc/core/sharding/transport.h"
#include "cc/core/table/table.h"

namespace mxrec {

struct RoutedFeature {
  const Table* table;
  const int64_t* keys;
  int64_t ids;
  bool pooled;
  int64_t send_count;  // if positive, the most distinct keys for one rank
  // Output, of PlacesBytes: tells PoolReplies where each id's row will be.
  uint8_t* places;
  KeptRoutes* kept = nullptr;  // if a gradient may follow
  bool half_width = false;     // see WireBytes
};

int64_t PlacesBytes(int64_t ids, int ranks);

struct Routed {
  SendBuffer requests;
  // The replies must be laid end to end, with rank r's from byte reply_splits[r].
  std::vector<int64_t> reply_splits;
};

// A request is, for each feature, a header and its keys.
Routed Route(const std::vector<RoutedFeature>& features, int ranks, const AllocateMessage& allocate,
             const Workers& workers);

struct ServedFeature {
  const Table* table;
  const float* default_row;  // these two as in LookupRequest
  bool before_update;
  KeptRoutes* kept = nullptr;
};

// A reply is, for each feature, a row for each key requested.
SendBuffer Serve(const std::vector<ServedFeature>& features, const RecvBuffer& requests,
                 const AllocateMessage& allocate, const Workers& workers);

// Runs Route and Serve with their exchanges, whose names end in `names`. It writes the replies to
// the memory that `allocate_replies` returns.
void Fetch(const std::vector<RoutedFeature>& routed, const std::vector<ServedFeature>& served,
           Transport& transport, const std::string& names,
           const FunctionRef<uint8_t*(int64_t)>& allocate_replies, const Workers& workers);

// Stands in for table.Lookup. The gradient's rows are the numbers of its RoutingPlan, whose id it
// returns as the index version, or 0 if the plan was not kept.
uint64_t PoolReplies(const Table& table, const LookupRequest& request,
                     Message<const uint8_t> places, Message<const uint8_t> replies,
                     const PoolOutputs<float>& outputs, const Workers& workers);

}  // namespace mxrec
