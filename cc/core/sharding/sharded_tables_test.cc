// Ranks that are simulated in one process, against whole tables that see every rank's batch.
#include <condition_variable>
#include <deque>
#include <future>

#include "cc/core/sharding/key_partition.h"
#include "cc/core/sharding/sharded_lookup.h"
#include "cc/core/sharding/sharded_update.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {
namespace {

// Indexed by rank, and then by table.
template <class T>
using Grid = std::vector<std::vector<T>>;

// Stands in for MPI, between threads.
class Network {
 public:
  explicit Network(int ranks) : ranks_(ranks), sent_(ranks) {}

  // Runs `work` on each rank. Once all have ended, it throws what the first of them threw.
  void Run(const std::function<void(Transport&)>& work) {
    std::vector<std::future<void>> running;
    for (int rank = 0; rank < ranks_; ++rank) {
      running.push_back(std::async(std::launch::async, [=] {
        End end(*this, rank);
        work(end);
      }));
    }
    for (auto& rank : running) rank.get();
  }

  std::atomic<int64_t> bytes_sent{0};

 private:
  struct End : Transport {
    End(Network& network, int own) : network(network), own(own) {}
    int rank() const override { return own; }
    int ranks() const override { return network.ranks_; }

    std::vector<int64_t> Start(const std::string&, const SendBuffer& outgoing) override {
      network.sent_[own] = outgoing;
      network.Meet();
      std::vector<int64_t> sizes;
      for (const SendBuffer& from : network.sent_) sizes.push_back(from[own].size);
      return sizes;
    }
    void Receive(const SendBuffer& incoming) override {
      for (int from = 0; from < ranks(); ++from) {
        if (from == own) continue;
        std::copy_n(network.sent_[from][own].bytes, incoming[from].size, incoming[from].bytes);
        network.bytes_sent += incoming[from].size;
      }
    }
    void Finish() override { network.Meet(); }
    void Abort(const std::string&) override { std::abort(); }

    Network& network;
    const int own;
  };

  void Meet() {
    std::unique_lock lock(mutex_);
    const int64_t all = (arrivals_++ / ranks_ + 1) * ranks_;
    arrived_.notify_all();
    arrived_.wait(lock, [&] { return arrivals_ >= all; });
  }

  const int ranks_;
  std::vector<SendBuffer> sent_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  int64_t arrivals_ = 0;
};

// Each table is split among the ranks or, if `replicated`, whole on every one.
class Cluster {
 public:
  Cluster(int ranks, const std::vector<TableOptions>& tables, bool replicated = false)
      : network(ranks),
        ranks_(ranks),
        tables_(tables.size()),
        replicated_(replicated),
        shards_(ranks) {
    for (auto& shards : shards_) {
      for (const TableOptions& options : tables) shards.push_back(std::make_unique<Shard>(options));
    }
  }

  Table& table(int rank, int t = 0) { return shards_[rank][t]->table; }
  Ledger& ledger(int rank, int t = 0) { return shards_[rank][t]->ledger; }

  // Each rank looks one batch up in each table.
  Grid<Looked> LookUp(const Grid<Batch>& batches, const LookupRequest& like = {}) {
    Grid<Looked> all(ranks_);
    network.Run([&](Transport& transport) {
      const int rank = transport.rank();
      Scratch scratch;
      std::vector<RoutedFeature> routed;
      std::vector<ServedFeature> served;
      for (int t = 0; t < tables_; ++t) {
        const Batch& batch = batches[rank][t];
        KeptRoutes* const kept = &shards_[rank][t]->routes;
        routed.push_back({&table(rank, t), batch.ids.data(), batch.size(), like.pooled,
                          like.send_count,
                          scratch.allocator()(0, PlacesBytes(batch.size(), ranks_)),
                          keeps_routes ? kept : nullptr, half_width});
        served.push_back({&table(rank, t), like.default_row, like.before_update, kept});
      }
      Message<const uint8_t> replies;
      const auto allocate = [&](int64_t bytes) {
        uint8_t* const room = scratch.allocator()(0, bytes);
        replies = {room, bytes};
        return room;
      };
      Fetch(routed, served, transport, "", allocate, workers_);
      for (int t = 0; t < tables_; ++t) {
        Looked& looked =
            all[rank].emplace_back(Looked::Before(batches[rank][t], table(rank, t).dim()));
        LookupRequest request = like;
        request.keys = looked.batch.ids.data();
        request.reduction = looked.batch.Reduce();
        looked.index_version = PoolReplies(table(rank, t), request,
                                           {routed[t].places, PlacesBytes(routed[t].ids, ranks_)},
                                           replies, looked.Outputs(), workers_);
      }
    });
    return all;
  }

  // One step over the gradients of all these lookups. Returns each table's outcome on each rank.
  Grid<StepOutcome> Step(const std::vector<Grid<Looked>>& lookups, float rate) {
    Grid<StepOutcome> outcomes(ranks_);
    network.Run([&](Transport& transport) {
      const int rank = transport.rank();
      std::vector<TableStep> steps;
      std::deque<std::vector<float>> sums;
      for (int t = 0; t < tables_; ++t) {
        std::vector<float>& sum = sums.emplace_back(kTicketSize);
        std::vector<float> ticket(sum.size());
        for (const Grid<Looked>& looked : lookups) {
          if (looked[rank].empty()) continue;
          ledger(rank, t).Record(looked[rank][t].Gradient(), nullptr, 1, ticket.data());
          for (size_t i = 0; i < sum.size(); ++i) sum[i] += ticket[i];
        }
        steps.push_back({{&ledger(rank, t), sum.data(), rate},
                         replicated_,
                         &shards_[rank][t]->routes,
                         half_width});
      }
      Scratch scratch;
      const AllocateMessage anywhere = scratch.allocator();
      const RecvBuffer received =
          AllToAll(transport, "", SendGradients(steps, {}, ranks_, anywhere, workers_), anywhere);
      AllOrNone(transport, "", [&](const BeforeCommit& agree) {
        outcomes[rank] = ApplyGradients(steps, received, workers_, agree);
      });
    });
    return outcomes;
  }

  // Checks that each key of table `t` is where it belongs, and that together they are `whole`'s.
  void CheckHolds(int t, const Table& whole) {
    Contents all;
    for (int rank = 0; rank < ranks_; ++rank) {
      const Contents own = ContentsOf(table(rank, t));
      for (const auto part : {&Contents::rows, &Contents::pending}) {
        if (replicated_ && rank > 0) {
          ASSERT_TRUE(SameBits(Flatten(own.*part), Flatten(all.*part)));
        }
        for (const auto& [key, numbers] : own.*part) {
          ASSERT_TRUE(replicated_ || OwnerOf(key, ranks_) == rank);
          (all.*part)[key] = numbers;
        }
      }
      const TableCounters ours = table(rank, t).stats().counters, theirs = whole.stats().counters;
      ASSERT_EQ(ours.step, theirs.step);
      ASSERT_EQ(ours.clock.now, theirs.clock.now);
    }
    // A rank sums its own gradients first, so the last bits differ.
    ASSERT_TRUE(AllNear(Flatten(all.rows), Flatten(ContentsOf(whole).rows), 1e-4));
    ASSERT_TRUE(SameBits(Flatten(all.pending), Flatten(ContentsOf(whole).pending)));
  }

  Network network;
  bool keeps_routes = true, half_width = false;

 private:
  struct Shard {
    explicit Shard(const TableOptions& options) : table(options), ledger(table, INT64_MAX) {}
    HostTable table;
    Ledger ledger;
    KeptRoutes routes;
  };

  const int ranks_, tables_;
  const bool replicated_;
  Grid<std::unique_ptr<Shard>> shards_;
  ThreadPool pool_{2};
  const Workers workers_ = pool_.workers();
};

constexpr int64_t kKeys = 200;

// Their odd widths leave gaps in a message, and only the second sends times and occurrences.
std::vector<TableOptions> TwoTables() {
  TableOptions plain =
      Options(3, {"adam", {{"beta_1", 0.8}, {"beta_2", 0.9}, {"epsilon", 0.05}}, 0.1});
  plain.padding_idx = 0;
  plain.padding_keys = {5, 6};
  TableOptions filtered =
      Options(5, {"rowwise_adagrad", {{"initial_accumulator_value", 1}, {"epsilon", 0}}});
  plain.decays_absent_rows = true;
  filtered.access_threshold = 3;
  filtered.eviction_threshold = 4;
  plain.initializer = filtered.initializer = {Initializer::Kind::kUniform, -1, 2};
  return {plain, filtered};
}

// Of any kind, and now and then without ids.
Grid<Batch> RandomBatches(Random& random, int ranks, int64_t most_bags) {
  Grid<Batch> batches(ranks);
  for (std::vector<Batch>& own : batches) {
    for (int t = 0; t < 2; ++t) {
      const auto kinds = EveryKindOfBatch(random, random.Below(most_bags), kKeys);
      own.push_back(kinds[random.Below(kinds.size())]);
    }
  }
  return batches;
}

TEST(ShardedTablesTest, ALookupOverAnyNumberOfRanksGivesTheBitsOfOneTable) {
  const std::vector<TableOptions> options = TwoTables();
  Random random(1);
  const std::vector<float> default_row = random.Values(5);
  for (const int ranks : {1, 2, 3, 8}) {
    Cluster cluster(ranks, options);
    HostTable wholes[] = {HostTable(options[0]), HostTable(options[1])};
    for (int t = 0; t < 2; ++t) {
      for (int64_t key = 1; key < kKeys; key += 2) {
        const std::vector<float> values = random.Values(options[t].dim);
        Assign(wholes[t], {key}, values);
        Assign(cluster.table(OwnerOf(key, ranks), t), {key}, values);
      }
    }
    for (int call = 0; call < 40; ++call) {
      LookupRequest request;
      request.pooled = call % 4 != 0;
      request.default_row = call % 3 == 0 ? default_row.data() : nullptr;
      Grid<Batch> batches = RandomBatches(random, ranks, 20);
      for (std::vector<Batch>& own : batches) {
        for (Batch& batch : own) batch = request.pooled ? batch : Batch::Unpooled(batch.ids);
      }
      const Grid<Looked> looked = cluster.LookUp(batches, request);
      for (int rank = 0; rank < ranks; ++rank) {
        for (int t = 0; t < 2; ++t) {
          SCOPED_TRACE(Text(ranks, " ranks, call ", call, ", rank ", rank, ", table ", t));
          const Looked expected = Look(wholes[t], batches[rank][t], request);
          ASSERT_TRUE(SameBits(looked[rank][t].out, expected.out));
          ASSERT_EQ(looked[rank][t].winners, expected.winners);
          for (size_t i = 0; i < expected.rows.size(); ++i)
            ASSERT_EQ(looked[rank][t].rows[i] == kLeftOut, expected.rows[i] == kLeftOut);
        }
      }
    }
  }
}

void CheckTraining(int ranks, bool replicated) {
  const std::vector<TableOptions> options = TwoTables();
  Cluster cluster(ranks, options, replicated);
  HostTable wholes[] = {HostTable(options[0]), HostTable(options[1])};
  Random random(ranks);
  for (int step = 0; step < 30; ++step) {
    SCOPED_TRACE(Text(ranks, " ranks, step ", step));
    std::vector<Grid<Looked>> lookups;
    std::deque<Looked> whole_lookups;
    std::vector<KeyGradient> whole_gradients[2];
    for (int64_t left = 1 + random.Below(2); left > 0; --left) {
      const Grid<Batch> batches = RandomBatches(random, ranks, 10);
      Grid<Looked>& all = lookups.emplace_back(cluster.LookUp(batches));
      for (int rank = 0; rank < ranks; ++rank) {
        for (int t = 0; t < 2; ++t) {
          Looked &looked = all[rank][t],
                 &whole = whole_lookups.emplace_back(Look(wholes[t], batches[rank][t]));
          if (replicated) looked = Look(cluster.table(rank, t), batches[rank][t]);
          ASSERT_TRUE(AllNear(looked.out, whole.out, 1e-4));
          // The clock counts steps at first, and then follows timestamps.
          for (int64_t i = 0; step >= 15 && i < looked.batch.size(); ++i) {
            looked.times.push_back(100 + step - random.Below(3));
          }
          whole.times = looked.times;
          whole.upstream = looked.upstream = random.Values(looked.out.size());
          whole_gradients[t].emplace_back(whole.Gradient()).gradient.scale = 1.0f / ranks;
        }
      }
    }
    // The rows that the owners have kept may then be other keys'.
    for (int t = 0; step % 3 == 0 && t < 2; ++t) {
      const int64_t key = random.Below(kKeys);
      wholes[t].Remove(&key, 1);
      for (int rank = 0; rank < ranks; ++rank) cluster.table(rank, t).Remove(&key, 1);
    }
    cluster.Step(lookups, 0.25);
    for (int t = 0; t < 2; ++t) {
      Apply(wholes[t], whole_gradients[t], 0.25);
      for (int rank = 0; step % 4 == 3 && rank < ranks; ++rank) cluster.table(rank, t).Evict();
      if (step % 4 == 3) wholes[t].Evict();
      cluster.CheckHolds(t, wholes[t]);
    }
  }
  ASSERT_TRUE(wholes[1].stats().counters.evicted > 0 && wholes[1].stats().pending_keys > 0);
}

TEST(ShardedTablesTest, ShardsTrainAdmitAndEvictLikeOneTableGivenTheMeanGradient) {
  for (const int ranks : {1, 2, 3, 8}) CheckTraining(ranks, /*replicated=*/false);
}

// Each shard alone would pass for a small table.
TEST(ShardedTablesTest, ShardsAndReplicasVisitTheAbsentRowsThatOneTableWould) {
  constexpr int kRanks = 3, kDim = 512, kRows = 1300;
  TableOptions options = Options(kDim, {"sgd", {}, /*weight_decay=*/0.1});
  options.decays_absent_rows = true;
  options.transform.l2 = 0.05;
  for (const bool replicated : {false, true}) {
    Cluster cluster(kRanks, {options}, replicated);
    HostTable whole(options);
    const std::vector<float> ones(kDim, 1);
    for (int64_t key = 0; key < kRows; ++key) {
      Assign(whole, {key}, ones);
      for (int rank = 0; rank < kRanks; ++rank) {
        if (replicated || rank == OwnerOf(key, kRanks)) Assign(cluster.table(rank), {key}, ones);
      }
    }
    for (int step = 0; step < 6; ++step) {
      Grid<Batch> batches;
      for (int rank = 0; rank < kRanks; ++rank) {
        batches.push_back({Batch::Unpooled(KeyRange(100 * step + 50 * rank, 700 * rank))});
      }
      Grid<Looked> looked = cluster.LookUp(batches);
      std::deque<Looked> whole_lookups;
      std::vector<KeyGradient> gradients;
      for (int rank = 0; rank < kRanks; ++rank) {
        if (replicated) looked[rank][0] = Look(cluster.table(rank), batches[rank][0]);
        const Looked& own = whole_lookups.emplace_back(Look(whole, batches[rank][0]));
        gradients.emplace_back(own.Gradient()).gradient.scale = 1.0f / kRanks;
      }
      cluster.Step({looked}, 0.25);
      Apply(whole, gradients, 0.25);
    }
    cluster.CheckHolds(0, whole);
  }
}

TEST(ShardedTablesTest, ReplicasTrainLikeOneTableAndKeepTheSameBits) {
  CheckTraining(3, /*replicated=*/true);
}

// One id for each of these keys, on every rank and in every table.
Grid<Batch> Everywhere(int ranks, int tables, const std::vector<int64_t>& keys) {
  return Grid<Batch>(ranks, std::vector(tables, Batch::Unpooled(keys)));
}

TEST(ShardedTablesTest, AStepTooLargeToSumAtOnceReachesEveryOwner) {
  constexpr int kDim = 64, kRepeats = 40;
  std::vector<int64_t> keys;
  for (int64_t i = 0; i < kRepeats * kKeys; ++i) keys.push_back(i % kKeys);
  Cluster cluster(3, {Options(kDim)});
  Grid<Looked> looked = cluster.LookUp(Everywhere(3, 1, keys));
  for (auto& own : looked) {
    for (size_t i = 0; i < own[0].upstream.size(); ++i) own[0].upstream[i] = keys[i / kDim];
  }
  cluster.Step({looked}, 1);
  for (int64_t key = 0; key < kKeys; ++key) {
    ASSERT_TRUE(
        AllNear(Read(cluster.table(OwnerOf(key, 3)), {key}), Numbers(kDim, -kRepeats * key), 1e-6));
  }
}

TEST(ShardedTablesTest, ARankWithoutAGradientStepsWithTheRestButNoGradientAtAllIsNoStep) {
  Cluster cluster(2, {Options(1)});
  Grid<Looked> looked = cluster.LookUp(Everywhere(2, 1, KeyRange(0, 10)));
  looked[1].clear();
  for (const auto& outcomes : cluster.Step({looked}, 1))
    ASSERT_EQ(outcomes[0], StepOutcome::kApplied);
  for (const auto& outcomes : cluster.Step({}, 1))
    ASSERT_EQ(outcomes[0], StepOutcome::kNothingToApply);
  HostTable whole(Options(1));
  Train(whole, KeyRange(0, 10), std::vector(10, 0.5f));
  cluster.CheckHolds(0, whole);
}

TEST(ShardedTablesTest, ANanOnOneRankSkipsItsTableOnAllAndNoOtherTable) {
  for (int bad = 0; bad < 3; ++bad) {
    Cluster cluster(3, {Options(1), Options(1)});
    Grid<Looked> looked = cluster.LookUp(Everywhere(3, 2, KeyRange(0, 20)));
    looked[bad][0].upstream[7] = NAN;
    const Grid<StepOutcome> outcomes = cluster.Step({looked}, 1);
    for (int rank = 0; rank < 3; ++rank) {
      ASSERT_EQ(outcomes[rank], (std::vector{StepOutcome::kNotFinite, StepOutcome::kApplied}));
      ASSERT_EQ(cluster.ledger(rank).skipped_steps(), 1);
      ASSERT_TRUE(Save(cluster.table(rank)) == Saved());
    }
  }
}

TEST(ShardedTablesTest, ATimestampInAnotherUnitIsRefusedEvenByARankThatIsSentNoKey) {
  constexpr int64_t kSeconds = 1'700'000'000;
  TableOptions options = Options(1);
  options.eviction_threshold = 1000;
  int64_t key = 0;
  while (OwnerOf(key, 2) == 0) ++key;
  Cluster cluster(2, {options});
  Grid<Looked> looked = cluster.LookUp(Everywhere(2, 1, {key, key}));
  looked[0].clear();
  looked[1][0].times = {kSeconds, 1000 * kSeconds};
  ASSERT_ERROR(Code::kInvalidArgument, "set_clock", cluster.Step({looked}, 1));
  ASSERT_EQ(cluster.table(0).stats().counters.step, 0);
}

TEST(ShardedTablesTest, AFullSliceStopsTheStepOfEveryTableOnEveryRank) {
  TableOptions small = Options(1);
  small.capacity = 3;
  std::vector<int64_t> keys;
  for (const int owner : {0, 2, 2, 2, 2, 1}) {
    keys.push_back(keys.empty() ? 0 : keys.back() + 1);
    while (OwnerOf(keys.back(), 3) != owner) ++keys.back();
  }
  Cluster cluster(3, {Options(1), small});
  ASSERT_ERROR(Code::kResourceExhausted, "since rank 2 failed",
               cluster.Step({cluster.LookUp(Everywhere(3, 2, keys))}, 1));
  for (int rank = 0; rank < 3; ++rank) {
    for (int t = 0; t < 2; ++t) ASSERT_TRUE(Save(cluster.table(rank, t)) == Saved());
  }
  keys.erase(keys.begin() + 1);
  for (const auto& outcomes : cluster.Step({cluster.LookUp(Everywhere(3, 2, keys))}, 1))
    ASSERT_EQ(outcomes[1], StepOutcome::kApplied);
}

// Returns the table's rows, and the bytes of the step.
std::pair<Numbers, int64_t> OneStep(int dim, int64_t ids, bool keeps_routes, bool half_width) {
  Cluster cluster(2, {Options(dim)});
  cluster.keeps_routes = keeps_routes;
  cluster.half_width = half_width;
  Random random(dim);
  std::vector<int64_t> keys(ids);
  for (int64_t i = 0; i < ids; ++i) keys[i] = i < kKeys ? i : random.Below(1 + random.Below(kKeys));
  Grid<Looked> looked = cluster.LookUp(Everywhere(2, 1, keys));
  for (auto& own : looked) own[0].upstream = random.Values(ids * dim);
  cluster.network.bytes_sent = 0;
  cluster.Step({looked}, 1);
  const int64_t bytes = cluster.network.bytes_sent;
  const std::vector<float> rows = cluster.LookUp(Everywhere(2, 1, KeyRange(0, kKeys)))[0][0].out;
  return {Numbers(rows.begin(), rows.end()), bytes};
}

TEST(ShardedTablesTest, GradientsTravelWithoutKeysToTheSameBitsOrInHalfTheBytes) {
  for (const auto& [dim, ids] : {std::pair{3, 400}, {16, 400}, {64, 9000}, {33, 20000}}) {
    SCOPED_TRACE(Text("dim ", dim));
    const auto [keyed, keyed_bytes] = OneStep(dim, ids, false, false);
    const auto [keyless, bytes] = OneStep(dim, ids, true, false);
    const auto [half_width, half_width_bytes] = OneStep(dim, ids, true, true);
    ASSERT_TRUE(SameBits(keyless, keyed));
    constexpr int64_t kSlack = 2 * 320;
    ASSERT_TRUE(keyed_bytes >= kKeys * (8 + 4 * dim) && bytes <= kKeys * 4 * dim + kSlack);
    ASSERT_LE(half_width_bytes, kKeys * 2 * dim + kSlack);
    double largest = 0, error = 0;
    for (size_t i = 0; i < keyed.size(); ++i) {
      largest = std::max(largest, std::abs(keyed[i]));
      error = std::max(error, std::abs(keyed[i] - half_width[i]));
    }
    ASSERT_TRUE(error > 0 && error < largest / 64);
  }
}

TEST(ShardedTablesTest, AHugeGradientFromOneRankSparesItsRow) {
  Cluster cluster(2, {Options(64)});
  Grid<Looked> looked = cluster.LookUp(Everywhere(2, 1, KeyRange(0, 9000)));
  looked[1][0].upstream[64 * 77] = 3e38;
  ASSERT_EQ(cluster.Step({looked}, 100)[OwnerOf(77, 2)][0], StepOutcome::kOverflowed);
  ASSERT_EQ(Read(cluster.table(OwnerOf(77, 2)), {77}), std::vector<float>(64, 0));
}

TEST(ShardedTablesTest, SendCountLimitsTheDistinctKeysForEachOwner) {
  int64_t owned[2] = {};
  std::vector<int64_t> keys;
  for (int64_t key = 0; key < 30; ++key) {
    ++owned[OwnerOf(key, 2)];
    keys.insert(keys.end(), 2, key);
  }
  Cluster cluster(2, {Options(1)});
  LookupRequest request;
  const int64_t needed = request.send_count = std::max(owned[0], owned[1]);
  cluster.LookUp(Everywhere(2, 1, keys), request);
  --request.send_count;
  ASSERT_ERROR(Code::kInvalidArgument, Text("send_count to at least ", needed),
               cluster.LookUp(Everywhere(2, 1, keys), request));
}

TEST(ShardedTablesTest, AMessageThatIsCutShortIsRefused) {
  HostTable table(Options(2));
  Ledger ledger(table, 1);
  const int64_t words[] = {0, 5, 0, 1};  // a header for five keys, and one of them
  const RecvBuffer received{{reinterpret_cast<const uint8_t*>(words), sizeof words}};
  Scratch scratch;
  const AllocateMessage anywhere = scratch.allocator();
  ASSERT_ERROR(Code::kInvalidArgument, "does not fit",
               Serve({{&table, nullptr, false}}, received, anywhere, {}));
  ASSERT_ERROR(Code::kInvalidArgument, "does not fit",
               ApplyGradients({{{&ledger, nullptr, 1}}}, received, {}));

  uint8_t* const places = anywhere(0, PlacesBytes(1, 1));
  Route({{&table, words, 1, false, 0, places}}, 1, anywhere, {});
  float out[2];
  ASSERT_ERROR(Code::kInvalidArgument, "too few",
               PoolReplies(table, {words, {Bags::OfWidth(1, 1)}}, {places, PlacesBytes(1, 1)},
                           {received[0].bytes, 4}, {out}, {}));
}

}  // namespace
}  // namespace mxrec::testing
