// A lookup of tables that are spread over ranks, in three parts with an exchange between each two:
//
//   Route        on the asking rank: each feature's distinct keys, bucketed by owner
//   Serve        on the owners: those keys' rows
//   PoolReplies  on the asking rank: pools the rows as they lie in the replies
#pragma once

#include <vector>

#include "cc/core/sharding/message_buffer.h"
#include "cc/core/table/table.h"

namespace mxrec {

struct RoutedFeature {
  const Table* table;
  const int64_t* keys;
  int64_t ids;
  bool pooled;
  int64_t send_count;  // if positive, the most distinct keys for one rank
  // Output: for each id, where its row will start among the floats of the replies; -1 if unread.
  int64_t* places;
};

// A request is, for each feature, a count and that many keys.
SendBuffer Route(const std::vector<RoutedFeature>& features, int ranks,
                 const AllocateBytes& allocate, const Workers& workers);

struct ServedFeature {
  const Table* table;
  const float* default_row;  // these two as in LookupRequest
  bool before_update;
};

// A reply is, for each feature, a row for each key requested.
SendBuffer Serve(const std::vector<ServedFeature>& features, const RecvBuffer& requests,
                 const AllocateBytes& allocate, const Workers& workers);

struct Replies {
  const float* floats;
  int64_t size;
};

// Stands in for table.Lookup. The gradient's rows are kNoRow or kLeftOut, at index version 0.
void PoolReplies(const Table& table, const LookupRequest& request, const int64_t* places,
                 const Replies& replies, const PoolOutputs<float>& outputs, const Workers& workers);

}  // namespace mxrec
