#include "cc/core/sharding/sharded_lookup.h"

#include <algorithm>

#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

// Starts a request, where `count` is of the keys that follow. It also starts a feature's places,
// where that many ReplyParts follow, and then each id's number.
struct Header {
  uint64_t plan;  // 0 unless it is kept
  int64_t count;
  int64_t half_width;
};

// The rows from one owner.
struct ReplyPart {
  int64_t count, offset;
};

// One feature's plan, and its places.
struct Routing {
  Routing(const RoutedFeature& feature, int ranks) {
    MessageCursor<uint8_t> cursor({feature.places, PlacesBytes(feature.ids, ranks)});
    header = cursor.Take<Header>(1);
    parts = cursor.Take<ReplyPart>(ranks);
    Row* const numbers = cursor.Take<Row>(feature.ids);
    const Padding& padding = feature.table->padding();
    const auto unread = [&](size_t) {
      for (int64_t i = 0; i < feature.ids; ++i) {
        if (padding.IsUnread(feature.keys[i], feature.pooled)) numbers[i] = kLeftOut;
      }
    };
    const RoutingPlan::LeaveOut leave_out = unread;
    plan = std::make_shared<RoutingPlan>(
        std::vector{RoutingPlan::Ids{feature.keys, feature.ids, numbers}}, ranks,
        padding.any() ? &leave_out : nullptr);
    int64_t most = 0;
    for (int rank = 0; rank < ranks; ++rank) most = std::max(most, plan->Count(rank));
    feature.table->CheckSendCount(most, feature.send_count);

    // A padding key that is read takes no gradient, so its plan does not suit the step.
    const auto is_padding = [&](int64_t key) { return padding.IsPaddingKey(key); };
    const bool kept =
        feature.kept != nullptr &&
        (!padding.any_keys() || std::none_of(plan->keys().begin(), plan->keys().end(), is_padding));
    *header = {kept ? plan->id() : 0, ranks, feature.half_width};
  }

  Header* header;
  ReplyPart* parts;
  std::shared_ptr<const RoutingPlan> plan;
};

// One rank's request for one feature.
struct Service {
  void Run(const Workers& workers) const {
    const int dim = feature->table->dim();
    LookupRequest request;
    request.keys = keys;
    request.reduction = {Bags::OfWidth(header.count, 1)};
    request.pooled = false;
    request.default_row = feature->default_row;
    request.before_update = feature->before_update;
    const auto room = header.half_width ? NewMessage(header.count * dim * 4) : nullptr;
    const auto wide = reinterpret_cast<float*>(header.half_width ? room.get() : rows);
    const PoolOutputs<float> outputs{wide, served ? served->rows.data() : nullptr};
    const uint64_t index_version = feature->table->Lookup(request, outputs, workers);
    if (served) served->index_version = index_version;
    if (!header.half_width) return;
    workers.ForRanges(header.count, RowsPerTask(dim), [&](int64_t begin, int64_t end) {
      ActiveKernels().round_to_16_bits(RowType::kBFloat16, &wide[begin * dim], (end - begin) * dim,
                                       reinterpret_cast<uint16_t*>(rows) + begin * dim);
    });
  }

  int asker;
  const ServedFeature* feature;
  Header header;
  const int64_t* keys;
  uint8_t* rows = nullptr;
  std::shared_ptr<ServedKeys> served = {};
};

template <class T>
void PoolAs(const Table& table, const LookupRequest& request, const std::vector<ReplyPart>& parts,
            const Row* numbers, Message<const uint8_t> replies, const PoolOutputs<float>& outputs,
            const Workers& workers) {
  const int64_t dim = table.dim();
  Row count = 0;
  for (const auto [rows, offset] : parts) {
    if (rows < 0 || rows > request.reduction.bags.ids() - count || offset < 0 || offset % 8 != 0 ||
        offset > replies.size - rows * dim * int64_t{sizeof(T)}) {
      FailInvalid("The rows from other ranks are too few.");
    }
    count += rows;
  }
  // By number, and then null for the ids that are left out.
  const Buffer<const T*> addresses = Uninitialized<const T*>(count + 1);
  const T** next = addresses.get();
  for (const auto [rows, offset] : parts) {
    for (int64_t i = 0; i < rows; ++i)
      *next++ = reinterpret_cast<const T*>(replies.bytes + offset) + i * dim;
  }
  *next = nullptr;

  const Padding& padding = table.padding();
  const Resolver<T> resolve = [&](Resolving<T>& range) {
    const Row* const own = numbers + range.begin;
    const T** const out = range.addresses;
    const int64_t size = range.size;
    Row highest = 0;
    for (int64_t i = 0; i < size; ++i) out[i] = addresses[std::min(own[i], count)];
    for (int64_t i = 0; i < size; ++i) {
      range.rows[i] = own[i] < count ? own[i] : kLeftOut;
      highest = std::max(highest, own[i]);
    }
    for (int64_t i = 0; padding.any_keys() && i < size; ++i) {
      if (padding.IsPaddingKey(request.keys[range.begin + i])) range.rows[i] = kLeftOut;
    }
    return highest >= count;
  };
  Pool<T>(request.reduction, dim, resolve, outputs, workers);
}

}  // namespace

int64_t PlacesBytes(int64_t ids, int ranks) {
  return sizeof(Header) + PaddedBytes<ReplyPart>(ranks) + PaddedBytes<Row>(ids);
}

Routed Route(const std::vector<RoutedFeature>& features, int ranks, const AllocateMessage& allocate,
             const Workers& workers) {
  std::vector<std::optional<Routing>> routings(features.size());
  workers.For(features.size(), [&](int64_t f) { routings[f].emplace(features[f], ranks); });

  std::vector<int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& routing : routings)
      sizes[rank] += sizeof(Header) + PaddedBytes<int64_t>(routing->plan->Count(rank));
  }
  Routed routed{AllocateForEachRank(sizes, allocate), {0}};
  for (int rank = 0; rank < ranks; ++rank) {
    MessageCursor cursor(routed.requests[rank]);
    int64_t offset = routed.reply_splits.back();
    for (size_t f = 0; f < features.size(); ++f) {
      const auto& [header, parts, plan] = *routings[f];
      const int64_t count = plan->Count(rank);
      *cursor.Take<Header>(1) = {header->plan, count, header->half_width};
      std::copy_n(plan->keys().data() + plan->Start(rank), count, cursor.Take<int64_t>(count));
      parts[rank] = {count, offset};
      offset += WholeLines(count * WireBytes(features[f].table->dim(), header->half_width));
    }
    routed.reply_splits.push_back(offset);
  }
  for (size_t f = 0; f < features.size(); ++f) {
    if (routings[f]->header->plan != 0) features[f].kept->Keep(routings[f]->plan);
  }
  return routed;
}

SendBuffer Serve(const std::vector<ServedFeature>& features, const RecvBuffer& requests,
                 const AllocateMessage& allocate, const Workers& workers) {
  std::vector<Service> services;
  std::vector<int64_t> sizes(requests.size());
  for (int rank = 0; rank < static_cast<int>(requests.size()); ++rank) {
    MessageCursor cursor(requests[rank]);
    for (const ServedFeature& feature : features) {
      const Header header = *cursor.Take<const Header>(1);
      const int64_t* const keys = cursor.Take<const int64_t>(header.count);
      services.push_back({rank, &feature, header, keys});
      sizes[rank] += WholeLines(header.count * WireBytes(feature.table->dim(), header.half_width));
      if (header.plan == 0 || feature.kept == nullptr) continue;
      services.back().served = std::make_shared<ServedKeys>(
          ServedKeys{header.plan, {keys, keys + header.count}, std::vector<Row>(header.count)});
    }
  }
  const SendBuffer replies = AllocateForEachRank(sizes, allocate);
  auto service = services.begin();
  for (const Message<uint8_t>& reply : replies) {
    MessageCursor cursor(reply);
    for (const ServedFeature& feature : features) {
      const auto [plan, count, half_width] = service->header;
      service++->rows = cursor.TakeRows(count, WireBytes(feature.table->dim(), half_width));
    }
  }
  workers.Share(
      services.size(), [&](int64_t i) { return services[i].header.count; },
      [&](int64_t i, const Workers& own) { services[i].Run(own); });
  for (const Service& each : services) {
    if (each.served) each.feature->kept->Keep(each.asker, each.served);
  }
  return replies;
}

void Fetch(const std::vector<RoutedFeature>& routed, const std::vector<ServedFeature>& served,
           Transport& transport, const std::string& names,
           const FunctionRef<uint8_t*(int64_t)>& allocate_replies, const Workers& workers) {
  Scratch scratch;
  const AllocateMessage anywhere = scratch.allocator();
  const Routed asked = Route(routed, transport.ranks(), anywhere, workers);
  const RecvBuffer requests = AllToAll(transport, "keys: " + names, asked.requests, anywhere);

  uint8_t* const replies = allocate_replies(asked.reply_splits.back());
  const AllocateMessage in_place = [&](int rank, int64_t bytes) {
    const int64_t* const splits = &asked.reply_splits[rank];
    if (bytes != splits[1] - splits[0]) MessageCursor<uint8_t>::FailMisfit();
    return replies + splits[0];
  };
  const AllocateMessage own_in_place = [&](int rank, int64_t bytes) {
    return (rank == transport.rank() ? in_place : anywhere)(rank, bytes);
  };
  const SendBuffer rows = Serve(served, requests, own_in_place, workers);
  AllToAll(transport, "rows: " + names, rows, in_place);
}

uint64_t PoolReplies(const Table& table, const LookupRequest& request,
                     Message<const uint8_t> places, Message<const uint8_t> replies,
                     const PoolOutputs<float>& outputs, const Workers& workers) {
  MessageCursor cursor(places);
  const Header header = *cursor.Take<const Header>(1);
  const ReplyPart* const parts = cursor.Take<const ReplyPart>(header.count);
  const Row* const numbers = cursor.Take<const Row>(request.reduction.bags.ids());
  (header.half_width ? PoolAs<BFloat16> : PoolAs<float>)(table, request,
                                                         {parts, parts + header.count}, numbers,
                                                         replies, outputs, workers);
  return header.plan;
}

}  // namespace mxrec
