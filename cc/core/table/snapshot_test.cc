// A snapshot is the table of its moment, whatever happens to the table while it is read.
#include <atomic>
#include <numeric>
#include <thread>

#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

using Code = Error::Code;

constexpr int64_t kAmple = int64_t{1} << 40;

std::vector<TableOptions> EveryKind() {
  const TableOptions plain =
      Options(3, {"adagrad", {{"initial_accumulator_value", 1}, {"epsilon", 0}}});
  TableOptions counted = plain, bounded = plain, decaying = plain;
  counted.access_threshold = 3;
  counted.eviction_threshold = 6;
  bounded.capacity = 90;
  bounded.when_full = WhenFull::kLfu;
  decaying.weight_decay = 0.1;
  decaying.decays_absent_rows = true;
  return {plain, counted, bounded, decaying, OnDisk(counted, 8), OnDisk(decaying, 8)};
}

void ChangeAtRandom(Table& table, Random& random) {
  std::vector<int64_t> keys(random.Below(60));
  for (int64_t& key : keys) key = random.Below(300) - 100;
  const std::vector<float> values = random.Values(keys.size() * table.dim());
  const int64_t choice = random.Below(10);
  if (choice < 7) return Train(table, keys, values, 0.5);
  if (choice < 8) return Assign(table, keys, values);
  choice < 9 ? Remove(table, keys) : void(table.Evict());
}

// Of a full snapshot, a merge refuses any key that comes twice.
void ReadInto(Table& copy, Table& table, int64_t checkpoint, bool delta, int64_t max_bytes,
              const FunctionRef<void()>& between_pieces) {
  for (bool more = true; more;) {
    between_pieces();
    const Saved piece = ReadSnapshot(table, checkpoint, max_bytes);
    copy.Merge(piece.Piece(delta), {});
    more = piece.next != 0;
  }
}

void CheckHolds(const Table& copy, const Contents& expected) {
  const Contents held = ContentsOf(copy);
  ASSERT_TRUE(SameBits(Flatten(held.rows), Flatten(expected.rows)));
  ASSERT_TRUE(SameBits(Flatten(held.pending), Flatten(expected.pending)));
}

std::vector<int64_t> KeysBelow(int64_t end) {
  std::vector<int64_t> keys(end);
  std::iota(keys.begin(), keys.end(), 0);
  return keys;
}

TEST(SnapshotTest, FullSavesAndDeltasHoldTheirMomentThoughSomeSavesFail) {
  Random random(1);
  for (const TableOptions& options : EveryKind()) {
    HostTable table(options);
    std::unique_ptr<Table> copy;
    for (int64_t checkpoint = 1; checkpoint < 60; ++checkpoint) {
      SCOPED_TRACE(Text("checkpoint ", checkpoint));
      const auto change = [&] {
        for (int64_t calls = random.Below(3); calls > 0; --calls) ChangeAtRandom(table, random);
      };
      change();
      const bool delta = copy && !random.OneIn(3), fails = random.OneIn(4);
      const Contents expected = ContentsOf(table);
      const int64_t step = table.stats().counters.step;
      table.BeginSnapshot({checkpoint, delta, kAmple, /*holds_changes_back=*/true});
      if (fails) {
        change();
      } else {
        if (!delta) copy = table.Another(options);
        ReadInto(*copy, table, checkpoint, delta, random.Below(900), change);
        CheckHolds(*copy, expected);
        ASSERT_EQ(copy->stats().counters.step, step);
        change();
      }
      table.EndSnapshot(checkpoint, !fails);
    }
  }
}

TEST(SnapshotTest, ChangesWaitForAReaderThatLagsAndKeepTheirResults) {
  constexpr int64_t kBacklog = 500;
  for (const TableOptions& options : EveryKind()) {
    HostTable table(options), twin(options);
    Random random(2), same(2);
    for (int64_t checkpoint = 1; checkpoint < 10; ++checkpoint) {
      HostTable copy(options);
      const Contents expected = ContentsOf(table);
      table.BeginSnapshot({checkpoint, /*delta=*/false, kBacklog, /*holds_changes_back=*/true});
      std::thread reader([&] { ReadInto(copy, table, checkpoint, false, 1, [] {}); });
      for (int call = 0; call < 20; ++call) ChangeAtRandom(table, random);
      table.SetClock(3);  // which no snapshot outlasts
      reader.join();
      table.EndSnapshot(checkpoint, /*saved=*/true);
      CheckHolds(copy, expected);
      for (int call = 0; call < 20; ++call) ChangeAtRandom(twin, same);
      twin.SetClock(3);
      CheckHolds(table, ContentsOf(twin));
    }
  }
}

TEST(SnapshotTest, TheBacklogStaysWithinItsLimitAndOneCall) {
  constexpr int64_t kRows = 20000, kBatch = 100, kBacklog = 10000;
  HostTable table(Options(8)), copy(Options(8));
  const std::vector<int64_t> keys = KeysBelow(kRows);
  Assign(table, keys, std::vector<float>(kRows * 8));
  table.BeginSnapshot({1, /*delta=*/false, kBacklog, /*holds_changes_back=*/true});
  std::thread reader([&] { ReadInto(copy, table, 1, false, 1, [] {}); });
  int64_t most = 0;
  for (auto end = keys.end(); end > keys.begin() + kRows / 2; end -= kBatch) {
    Train(table, {end - kBatch, end}, std::vector<float>(kBatch * 8, 1));
    most = std::max(most, table.SnapshotBacklog());
  }
  Remove(table, keys);
  most = std::max(most, table.SnapshotBacklog());
  reader.join();
  ASSERT_GT(2 * kBacklog + 1000, most);
  ASSERT_EQ(Read(copy, keys), std::vector<float>(kRows * 8));
  ASSERT_EQ(copy.stats().keys, kRows);
}

TEST(SnapshotTest, ItFollowsTheRowsThatACompactionMoves) {
  constexpr int64_t kRows = 10000;
  HostTable table(Options(64)), copy(Options(64));
  Assign(table, KeysBelow(kRows), Random(3).Values(kRows * 64));
  const Contents expected = ContentsOf(table);
  const int64_t bytes = table.stats().bytes;
  table.BeginSnapshot({1, /*delta=*/false, kAmple, /*holds_changes_back=*/true});
  copy.Merge(ReadSnapshot(table, 1, 100000).Piece(/*delta=*/false), {});
  Remove(table, KeysBelow(kRows * 0.9));
  ASSERT_GT(bytes / 2, table.stats().bytes);
  ReadInto(copy, table, 1, false, 100000, [] {});
  CheckHolds(copy, expected);
}

TEST(SnapshotTest, ItKeepsTheTimesFromBeforeTheFirstTimestamps) {
  TableOptions options = Options(1);
  options.eviction_threshold = 9;
  options.access_threshold = 2;
  HostTable table(options), copy(options);
  Train(table, {1, 1, 2}, {1, 1, 1});
  const Contents expected = ContentsOf(table);
  table.BeginSnapshot({1, /*delta=*/false, kAmple, /*holds_changes_back=*/true});
  Looked looked = Look(table, Batch::Unpooled({3}));
  looked.times = {1000};
  std::thread trainer([&] { Apply(table, {looked.Gradient()}); });
  ReadInto(copy, table, 1, false, 1, [&] {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    EXPECT_EQ(table.SnapshotBacklog(), 0);
  });
  trainer.join();
  CheckHolds(copy, expected);
}

TEST(SnapshotTest, OneThatHoldsNothingBackIsSpoiltByAChangeOrByAnotherSnapshot) {
  const std::function<void(Table&)> changes[] = {
      [](Table& table) { Train(table, {1}, {1}); }, [](Table& table) { Remove(table, {1}); },
      [](Table& table) { table.SetClock(1); }, [](Table& table) { Load(table, {{2}, {2}}); },
      [](Table& table) { table.BeginSnapshot({2}); }};
  for (const auto& change : changes) {
    HostTable table(Options(1));
    Assign(table, {1}, {1});
    table.BeginSnapshot({1});
    change(table);
    ASSERT_ERROR(Code::kFailedPrecondition, "changed while", ReadSnapshot(table, 1));
    table.EndSnapshot(1, /*saved=*/false);
    table.EndSnapshot(2, /*saved=*/false);
    ASSERT_EQ(table.stats().delta_base, 0);
  }
}

}  // namespace
}  // namespace mxrec::testing
