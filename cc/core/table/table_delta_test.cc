// A copy that is given a table's deltas must stay like it, and a delta must hold no more than that
// takes.
#include <algorithm>
#include <atomic>
#include <set>
#include <thread>

#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

using Keys = std::set<int64_t>;

// The keys that a delta names, in rising order.
struct Delta {
  std::vector<int64_t> rows, pending, removed;
};

// Merges the table's delta into the copy, in pieces of about `max_bytes`, and starts the next.
Delta CatchUp(Table& table, Table& copy, int64_t max_bytes = INT64_MAX) {
  const int64_t checkpoint = table.stats().delta_base + 1;
  Delta delta;
  table.BeginSnapshot({checkpoint, /*delta=*/true});
  for (bool more = true; more;) {
    const Saved piece = ReadSnapshot(table, checkpoint, max_bytes);
    copy.Merge(piece.Piece(/*delta=*/true), {});
    delta.rows.insert(delta.rows.end(), piece.keys.begin(), piece.keys.end());
    delta.removed.insert(delta.removed.end(), piece.removed.begin(), piece.removed.end());
    for (const auto& entry : piece.pending) delta.pending.push_back(int64_t{entry.key});
    more = piece.next != 0;
  }
  table.EndSnapshot(checkpoint, /*saved=*/true);
  std::sort(delta.rows.begin(), delta.rows.end());
  return delta;
}

std::vector<int64_t> CountersOf(const Table& table) {
  const TableCounters counters = table.stats().counters;
  return {counters.step, counters.inserted, counters.evicted, counters.clock.now};
}

void CheckAlike(const Table& copy, const Table& table) {
  const Contents ours = ContentsOf(copy), theirs = ContentsOf(table);
  ASSERT_TRUE(SameBits(Flatten(ours.rows), Flatten(theirs.rows)));
  ASSERT_TRUE(SameBits(Flatten(ours.pending), Flatten(theirs.pending)));
  ASSERT_EQ(CountersOf(copy), CountersOf(table));
}

// Makes one random call. Adds the keys whose rows or counts it may have written to `written`.
void Change(Table& table, Random& random, Keys& written) {
  std::vector<int64_t> keys(random.Below(40));
  for (int64_t& key : keys) key = random.Below(300) - 100;
  const std::vector<float> values = random.Values(keys.size() * table.dim());
  const int64_t choice = random.Below(12);
  if (choice < 8) written.insert(keys.begin(), keys.end());
  if (choice < 7) {
    Train(table, keys, values, 0.5);
  } else if (choice < 8) {
    Assign(table, keys, values);
  } else if (choice < 10) {
    Remove(table, keys);
  } else if (choice < 11) {
    table.Evict();
  } else {
    const int64_t now = std::max<int64_t>(0, table.stats().counters.clock.now - random.Below(3));
    const Saved saved = Save(table);
    for (size_t i = 0; i < saved.times.size(); ++i) {
      if (saved.times[i] > now) written.insert(saved.keys[i]);
    }
    for (const auto& entry : saved.pending) {
      if (entry.time > now) written.insert(int64_t{entry.key});
    }
    table.SetClock(now);
  }
}

std::vector<int64_t> Among(const Keys& keys, const std::map<int64_t, Numbers>& rows) {
  std::vector<int64_t> both;
  std::copy_if(keys.begin(), keys.end(), std::back_inserter(both),
               [&](int64_t key) { return rows.count(key) > 0; });
  return both;
}

void CheckRandomDeltas(const TableOptions& options) {
  HostTable table(options), copy(options);
  Random random(1);
  StartDeltas(table);
  size_t removed = 0;
  for (int round = 0; round < 150; ++round) {
    SCOPED_TRACE(Text("round ", round));
    Keys written;
    for (int64_t calls = random.Below(6); calls > 0; --calls) Change(table, random, written);
    const Delta delta = CatchUp(table, copy, random.OneIn(2) ? random.Below(300) : INT64_MAX);
    CheckAlike(copy, table);

    const Contents now = ContentsOf(table);
    ASSERT_EQ(delta.rows, Among(written, now.rows));
    ASSERT_EQ(delta.pending, Among(written, now.pending));
    for (const int64_t key : delta.removed)
      ASSERT_TRUE(now.rows.count(key) + now.pending.count(key) == 0);
    removed += delta.removed.size();
  }
  ASSERT_GT(removed, 100);
}

// An empty table for the deltas of one with these options.
TableOptions ForDeltas(TableOptions options) {
  options.capacity = kMaxRows;
  options.ssd_folders.clear();
  return options;
}

// Lays one to three deltas at a time over a copy.
void CheckRandomOverlays(const TableOptions& options) {
  HostTable table(options), copy(options);
  Random random(2);
  StartDeltas(table);
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(Text("round ", round));
    HostTable staged(ForDeltas(options));
    std::vector<int64_t> removed;
    for (int64_t deltas = 1 + random.Below(3); deltas > 0; --deltas) {
      Keys written;
      for (int64_t calls = random.Below(6); calls > 0; --calls) Change(table, random, written);
      const Delta delta = CatchUp(table, staged);
      removed.insert(removed.end(), delta.removed.begin(), delta.removed.end());
    }
    Table::OverlayAll({{&copy, &staged, removed, copy.stats().version, 1}}, {});
    CheckAlike(copy, table);
    ASSERT_EQ(staged.stats().version, copy.stats().version);
  }
}

const OptimizerTwin kRowwise = {"rowwise_adagrad",
                                {{"initial_accumulator_value", 1}, {"epsilon", 0}}};

TEST(TableDeltaTest, DeltasCarryStepsAssignmentsAndRemovals) {
  TableOptions options = Options(3, {"momentum", {{"momentum", 0.5}, {"nesterov", 0}}});
  options.initializer = {Initializer::Kind::kUniform, -1, 2};
  options.padding_idx = 0;
  CheckRandomDeltas(options);
}

TEST(TableDeltaTest, DeltasCarryAdmissionEvictionAndTheClockFromEitherTier) {
  TableOptions options = Options(2, kRowwise);
  options.access_threshold = 2;
  options.eviction_threshold = 9;
  CheckRandomDeltas(options);
  CheckRandomDeltas(OnDisk(options, /*ram_rows=*/20));
}

TEST(TableDeltaTest, DeltasLaidOverACopyInPlaceCarryTheSame) {
  TableOptions options = Options(2, kRowwise);
  CheckRandomOverlays(options);
  options.access_threshold = 2;
  options.eviction_threshold = 9;
  CheckRandomOverlays(options);
  CheckRandomOverlays(OnDisk(options, /*ram_rows=*/20));
  options.capacity = 45;
  options.when_full = WhenFull::kLfu;
  CheckRandomOverlays(options);
}

TEST(TableDeltaTest, IfOneTableCannotTakeItsChangesNoneDoes) {
  TableOptions options = Options(1);
  options.capacity = 2;
  HostTable first(options), second(options), one(ForDeltas(options)), two(ForDeltas(options));
  for (Table* table : {&first, &second}) Assign(*table, {1, 2}, {1, 2});
  Assign(one, {3}, {3});
  Assign(two, {3, 4}, {3, 4});
  const uint64_t version = first.stats().version;
  const auto overlay = [&](std::vector<int64_t> removed, uint64_t at) {
    Table::OverlayAll({{&first, &one, {1}, version, 0}, {&second, &two, removed, at, 0}}, {});
  };
  ASSERT_ERROR(Code::kResourceExhausted, "need 3 rows", overlay({1, 1, 9}, version));
  ASSERT_ERROR(Code::kFailedPrecondition, "changed", overlay({1, 2}, version + 1));
  for (Table* table : {&first, &second}) ASSERT_EQ(Read(*table, {1, 2, 3}), Floats({1, 2, 0}));
  overlay({1, 2, 3}, version);
  ASSERT_EQ(Read(first, {1, 2, 3, 4}), Floats({0, 2, 3, 0}));
  ASSERT_EQ(Read(second, {1, 2, 3, 4}), Floats({0, 0, 3, 4}));
}

TEST(TableDeltaTest, ALookupSeesAllOfAnOverlayOrNoneOfIt) {
  const TableOptions options = Options(32);
  const std::vector<int64_t> keys = KeyRange(0, 200);
  HostTable table(options);
  std::atomic<bool> done{false};
  std::atomic<int> mixed{0};
  std::thread reader([&] {
    while (!done) {
      const std::vector<float> read = Read(table, keys);
      mixed += std::count(read.begin(), read.end(), read[0]) != 200 * 32;
    }
  });
  for (int step = 1; step <= 100; ++step) {
    HostTable staged(options);
    if (step % 3 != 0) Assign(staged, keys, std::vector<float>(200 * 32, step));
    Table::OverlayAll({{&table, &staged, keys, table.stats().version, 0}}, {});
  }
  done = true;
  reader.join();
  ASSERT_EQ(mixed.load(), 0);
}

TEST(TableDeltaTest, AFullCopyGivesUpItsOldKeysBeforeItTakesNewOnes) {
  TableOptions options = Options(1);
  options.capacity = 2;
  HostTable table(options), copy(options);
  StartDeltas(table);
  Assign(table, {1, 2}, {1, 2});
  CatchUp(table, copy);
  Remove(table, {1, 2});
  Assign(table, {3, 4}, {3, 4});
  ASSERT_EQ(CatchUp(table, copy, /*max_bytes=*/1).removed, Ints({1, 2}));
  CheckAlike(copy, table);
}

TEST(TableDeltaTest, NoDeltaComesFromATableWithoutABase) {
  HostTable table(Options(1));
  ASSERT_ERROR(Code::kFailedPrecondition, "changed while", SaveDelta(table));
}

TEST(TableDeltaTest, TheFirstTimestampsChangeEveryKeysTimeAndSoEndTheBase) {
  TableOptions options = Options(1);
  options.eviction_threshold = 9;
  HostTable table(options);
  Train(table, {1}, {1});
  for (const int64_t base : {0, 1}) {
    StartDeltas(table);
    Looked looked = Look(table, Batch::Unpooled({2}));
    looked.times = {1000};
    Apply(table, {looked.Gradient()});
    ASSERT_EQ(table.stats().delta_base, base);
  }
}

TEST(TableDeltaTest, AnAdoptedCheckpointIsTheBaseOfTheNextDelta) {
  HostTable table(Options(1)), staged(Options(1)), copy(Options(1));
  StartDeltas(table);
  Assign(table, {8, 9}, {8, 9});
  for (Table* const restored : {&staged, &copy}) Load(*restored, {{1, 2}, {1, 2}});
  table.Adopt(staged, 5);
  ASSERT_EQ(table.stats().delta_base, 5);
  Train(table, {2}, {1});
  ASSERT_EQ(CatchUp(table, copy).rows, Ints({2}));
  CheckAlike(copy, table);
}

}  // namespace
}  // namespace mxrec::testing
