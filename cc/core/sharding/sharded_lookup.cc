#include "cc/core/sharding/sharded_lookup.h"

#include <algorithm>

#include "cc/core/sharding/key_partition.h"

namespace mxrec {
namespace {

// One feature's distinct keys, and where each goes.
struct Buckets {
  Buckets(const RoutedFeature& feature, int ranks)
      : distinct(feature.ids), numbers(Uninitialized<uint32_t>(feature.ids)) {
    distinct.Add(feature.keys, feature.ids, numbers.get());
    const Padding& padding = feature.table->padding();
    partition = {distinct, ranks,
                 [&](int64_t n) { return padding.IsUnread(distinct[n], feature.pooled); }};
    feature.table->CheckSendCount(
        *std::max_element(partition.counts().begin(), partition.counts().end()),
        feature.send_count);
  }

  DistinctKeys distinct;
  Buffer<uint32_t> numbers;
  KeyPartition partition;
};

}  // namespace

SendBuffer Route(const std::vector<RoutedFeature>& features, int ranks,
                 const AllocateBytes& allocate, const Workers& workers) {
  const int64_t count = features.size();
  std::vector<std::optional<Buckets>> buckets(count);
  workers.For(count, [&](int64_t f) { buckets[f].emplace(features[f], ranks); });

  std::vector<int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& bucket : buckets)
      sizes[rank] += PaddedBytes<int64_t>(1 + bucket->partition.counts()[rank]);
  }
  const SendBuffer buffer = NewSendBuffer(sizes, allocate);
  // For each feature and rank: where the keys go, and where their rows will come back.
  std::vector<int64_t*> keys(count * ranks);
  std::vector<int64_t> rows(count * ranks);
  for (int64_t rank = 0, reply_floats = 0; rank < ranks; ++rank) {
    MessageCursor cursor(buffer, rank);
    for (int64_t f = 0; f < count; ++f) {
      const int64_t size = *cursor.Take<int64_t>(1) = buckets[f]->partition.counts()[rank];
      keys[f * ranks + rank] = cursor.Take<int64_t>(size);
      rows[f * ranks + rank] = reply_floats;
      reply_floats += PaddedBytes<float>(size * features[f].table->dim()) / sizeof(float);
    }
  }
  workers.For(count, [&](int64_t f) {
    const Buckets& bucket = *buckets[f];
    const int64_t dim = features[f].table->dim();
    std::vector<int64_t> places(bucket.distinct.size(), -1);
    for (int64_t n = 0; n < bucket.distinct.size(); ++n) {
      const auto [owner, index] = bucket.partition[n];
      if (owner == KeyPartition::kNowhere) continue;
      keys[f * ranks + owner][index] = bucket.distinct[n];
      places[n] = rows[f * ranks + owner] + index * dim;
    }
    for (int64_t i = 0; i < features[f].ids; ++i) features[f].places[i] = places[bucket.numbers[i]];
  });
  return buffer;
}

SendBuffer Serve(const std::vector<ServedFeature>& features, const RecvBuffer& requests,
                 const AllocateBytes& allocate, const Workers& workers) {
  struct Job {
    const Table* table;
    LookupRequest request;
    float* out;
  };
  std::vector<Job> jobs;
  std::vector<int64_t> sizes(requests.ranks());
  for (int rank = 0; rank < requests.ranks(); ++rank) {
    MessageCursor cursor(requests, rank);
    for (const ServedFeature& feature : features) {
      const int64_t count = *cursor.Take<const int64_t>(1);
      LookupRequest request;
      request.keys = cursor.Take<const int64_t>(count);
      request.reduction = {Bags::OfWidth(count, 1)};
      request.pooled = false;
      request.default_row = feature.default_row;
      request.before_update = feature.before_update;
      jobs.push_back({feature.table, request, nullptr});
      sizes[rank] += PaddedBytes<float>(count * feature.table->dim());
    }
  }
  const SendBuffer buffer = NewSendBuffer(sizes, allocate);
  auto job = jobs.begin();
  for (int rank = 0; rank < requests.ranks(); ++rank) {
    MessageCursor cursor(buffer, rank);
    for (size_t f = 0; f < features.size(); ++f, ++job) {
      job->out = cursor.Take<float>(job->request.reduction.bags.ids(), job->table->dim());
    }
  }
  workers.Share(
      jobs.size(), [&](int64_t i) { return jobs[i].request.reduction.bags.ids(); },
      [&](int64_t i, const Workers& own) {
        jobs[i].table->Lookup(jobs[i].request, {jobs[i].out}, own);
      });
  return buffer;
}

void PoolReplies(const Table& table, const LookupRequest& request, const int64_t* places,
                 const Replies& replies, const PoolOutputs<float>& outputs,
                 const Workers& workers) {
  const Resolver<float> resolve = [&](Resolving<float>& range) {
    const int64_t last = replies.size - table.dim();
    bool gaps = false;
    for (int64_t i = 0; i < range.size; ++i) {
      const int64_t place = places[range.begin + i];
      if (place > last && place >= 0) FailInvalid("The rows from other ranks are too few.");
      const bool padding_key = table.padding().IsPaddingKey(request.keys[range.begin + i]);
      range.addresses[i] = place < 0 ? nullptr : replies.floats + place;
      range.rows[i] = place < 0 || padding_key ? kLeftOut : kNoRow;
      gaps |= place < 0;
    }
    return gaps;
  };
  Pool(request.reduction, table.dim(), resolve, outputs, workers);
}

}  // namespace mxrec
