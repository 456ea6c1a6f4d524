#include "cc/core/sharding/sharded_lookup.h"

#include <algorithm>

#include "cc/core/sharding/key_partition.h"

namespace mxrec {
namespace {

// One feature's distinct keys, each with its seat.
struct Buckets {
  Buckets(const RoutedFeature& feature, int ranks)
      : distinct(feature.ids), numbers(Uninitialized<uint32_t>(feature.ids)) {
    distinct.Add(feature.keys, feature.ids, numbers.get());
    const Padding& padding = feature.table->padding();
    seats = {distinct, ranks, [&](int64_t key) { return padding.IsUnread(key, feature.pooled); }};
    feature.table->CheckSendCount(*std::max_element(seats.counts().begin(), seats.counts().end()),
                                  feature.send_count);
  }

  DistinctKeys distinct;
  Buffer<uint32_t> numbers;
  Seats seats;
};

}  // namespace

Outbox Route(const std::vector<RoutedFeature>& features, int ranks, const AllocateBytes& allocate,
             const Workers& workers) {
  const int64_t count = features.size();
  std::vector<std::optional<Buckets>> buckets(count);
  workers.For(count, [&](int64_t f) { buckets[f].emplace(features[f], ranks); });

  std::vector<int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& bucket : buckets)
      sizes[rank] += MailBytes<int64_t>(1 + bucket->seats.counts()[rank]);
  }
  const Outbox outbox = NewOutbox(sizes, allocate);
  // For each feature and rank: where the keys go, and where their rows will come back.
  std::vector<int64_t*> keys(count * ranks);
  std::vector<int64_t> rows(count * ranks);
  for (int64_t rank = 0, reply_floats = 0; rank < ranks; ++rank) {
    Letter letter(outbox, rank);
    for (int64_t f = 0; f < count; ++f) {
      const int64_t size = *letter.Take<int64_t>(1) = buckets[f]->seats.counts()[rank];
      keys[f * ranks + rank] = letter.Take<int64_t>(size);
      rows[f * ranks + rank] = reply_floats;
      reply_floats += MailBytes<float>(size * features[f].table->dim()) / sizeof(float);
    }
  }
  workers.For(count, [&](int64_t f) {
    const Buckets& bucket = *buckets[f];
    const int64_t dim = features[f].table->dim();
    std::vector<int64_t> places(bucket.distinct.size(), -1);
    for (int64_t n = 0; n < bucket.distinct.size(); ++n) {
      const auto [owner, index] = bucket.seats[n];
      if (owner == Seats::kNowhere) continue;
      keys[f * ranks + owner][index] = bucket.distinct[n];
      places[n] = rows[f * ranks + owner] + index * dim;
    }
    for (int64_t i = 0; i < features[f].ids; ++i) features[f].places[i] = places[bucket.numbers[i]];
  });
  return outbox;
}

Outbox Serve(const std::vector<ServedFeature>& features, const Inbox& requests,
             const AllocateBytes& allocate, const Workers& workers) {
  struct Job {
    const Table* table;
    LookupRequest request;
    float* out;
  };
  std::vector<Job> jobs;
  std::vector<int64_t> sizes(requests.ranks());
  for (int rank = 0; rank < requests.ranks(); ++rank) {
    Letter letter(requests, rank);
    for (const ServedFeature& feature : features) {
      const int64_t count = *letter.Take<const int64_t>(1);
      LookupRequest request;
      request.keys = letter.Take<const int64_t>(count);
      request.reduction = {Bags::OfWidth(count, 1)};
      request.pooled = false;
      request.default_row = feature.default_row;
      request.before_update = feature.before_update;
      jobs.push_back({feature.table, request, nullptr});
      sizes[rank] += MailBytes<float>(count * feature.table->dim());
    }
  }
  const Outbox outbox = NewOutbox(sizes, allocate);
  auto job = jobs.begin();
  for (int rank = 0; rank < requests.ranks(); ++rank) {
    Letter letter(outbox, rank);
    for (size_t f = 0; f < features.size(); ++f, ++job) {
      job->out = letter.Take<float>(job->request.reduction.bags.ids(), job->table->dim());
    }
  }
  workers.Share(
      jobs.size(), [&](int64_t i) { return jobs[i].request.reduction.bags.ids(); },
      [&](int64_t i, const Workers& own) {
        jobs[i].table->Lookup(jobs[i].request, {jobs[i].out}, own);
      });
  return outbox;
}

void Stitch(const Table& table, const LookupRequest& request, const int64_t* places,
            const Replies& replies, const PoolOutputs<float>& outputs, const Workers& workers) {
  const Resolver<float> resolve = [&](Resolving<float>& range) {
    const int64_t last = replies.size - table.dim();
    bool gaps = false;
    for (int64_t i = 0; i < range.size; ++i) {
      const int64_t place = places[range.begin + i];
      if (place > last && place >= 0) FailInvalid("The rows from other ranks are too few.");
      const bool frozen = table.padding().IsFrozen(request.keys[range.begin + i]);
      range.addresses[i] = place < 0 ? nullptr : replies.floats + place;
      range.rows[i] = place < 0 || frozen ? kLeftOut : kNoRow;
      gaps |= place < 0;
    }
    return gaps;
  };
  Pool(request.reduction, table.dim(), resolve, outputs, workers);
}

}  // namespace mxrec
