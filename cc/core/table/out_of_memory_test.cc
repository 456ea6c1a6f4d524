// This program's operator new can be told to fail.
#include <cstdlib>
#include <new>
#include <utility>

#include "cc/core/table/host_table.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"

namespace {

thread_local int64_t allocations_left = INT64_MAX;

}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) {
  void* const memory = allocations_left-- > 0 ? std::malloc(bytes) : nullptr;
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
// GoogleTest calls this form. AddressSanitizer's own would not match the operator delete below.
[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return allocations_left-- > 0 ? std::malloc(bytes) : nullptr;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace mxrec::testing {
namespace {

TEST(OutOfMemoryTest, WhereverMemoryRunsOutAllTablesStepOrNoneDoes) {
  const Workers workers(2, [](std::function<void()> helper) { helper(); });
  // One step is sorted, one is summed directly, and one is small enough for a single thread.
  const int64_t ids[] = {9000, 3000, 10};
  int refused = 0;
  for (int64_t allowed = 0, left = -1; left < 0; ++allowed) {
    SCOPED_TRACE(Text(allowed, " allocations"));
    HostTable tables[] = {HostTable(Options(64)), HostTable(Options(1)), HostTable(Options(1))};
    Looked looked[3];
    std::vector<KeyGradient> gradients[3];
    std::vector<Table::Update> updates;
    for (int t = 0; t < 3; ++t) {
      Assign(tables[t], {0}, std::vector<float>(tables[t].dim()));
      looked[t] = Look(tables[t], Batch::Unpooled(KeyRange(0, ids[t])));
      gradients[t] = {looked[t].Gradient()};
      updates.push_back({&tables[t], &gradients[t], 1});
    }

    bool stepped = true;
    allocations_left = allowed;
    try {
      Table::ApplyAll(std::move(updates), workers);
    } catch (const std::bad_alloc&) {
      stepped = false;
    }
    left = std::exchange(allocations_left, INT64_MAX);

    refused += !stepped;
    for (int t = 0; t < 3; ++t) {
      ASSERT_EQ(tables[t].stats().keys, stepped ? ids[t] : 1);
      ASSERT_EQ(Read(tables[t], {0})[0], stepped ? -1 : 0);
    }
  }
  ASSERT_GT(refused, 0);
}

TEST(OutOfMemoryTest, WhereverMemoryRunsOutAbsentRowsDecayAsTheyWouldHave) {
  constexpr int kDim = 2048;
  TableOptions options = Options(kDim, {"sgd", {}, /*weight_decay=*/0.5});
  options.decays_absent_rows = true;
  std::vector<Numbers> results;
  for (int64_t allowed = 0, left = -1; left < 0; ++allowed) {
    left = 0;
    HostTable table(options);
    Assign(table, KeyRange(0, 250), std::vector<float>(250 * kDim, 1));
    for (int step = 0; step < 4; ++step) {
      const Looked looked = Look(table, Batch::Unpooled(KeyRange(250 + 4 * step, 4)));
      const std::vector<KeyGradient> gradients = {looked.Gradient()};
      allocations_left = allowed;
      try {
        Apply(table, gradients);
        left = std::min(left, std::exchange(allocations_left, INT64_MAX));
      } catch (const std::bad_alloc&) {
        left = std::min(left, std::exchange(allocations_left, INT64_MAX));
        Apply(table, gradients);
      }
    }
    Numbers& firsts = results.emplace_back();
    for (int64_t key = 0; key < 266; ++key) firsts.push_back(Read(table, {key})[0]);
  }
  ASSERT_LT(std::count(results.back().begin(), results.back().end(), 1), 100);
  for (const Numbers& result : results) ASSERT_TRUE(SameBits(result, results.back()));
}

TEST(OutOfMemoryTest, WhereverMemoryRunsOutAllTablesTakeTheirDeltasOrNoneDoes) {
  int refused = 0;
  for (int64_t allowed = 0, left = -1; left < 0; ++allowed) {
    SCOPED_TRACE(Text(allowed, " allocations"));
    HostTable tables[] = {HostTable(Options(1)), HostTable(Options(1))};
    HostTable staged[] = {HostTable(Options(1)), HostTable(Options(1))};
    std::vector<Table::Changes> changes;
    for (int t = 0; t < 2; ++t) {
      Assign(tables[t], {-1, 0}, {7, 7});
      Assign(staged[t], KeyRange(0, 2000), std::vector<float>(2000, 1));
      changes.push_back({&tables[t], &staged[t], {-1}, tables[t].stats().version, 0});
    }
    bool taken = true;
    allocations_left = allowed;
    try {
      Table::OverlayAll(std::move(changes), {});
    } catch (const std::bad_alloc&) {
      taken = false;
    }
    left = std::exchange(allocations_left, INT64_MAX);
    refused += !taken;
    for (const Table& table : tables) {
      ASSERT_EQ(table.stats().keys, taken ? 2000 : 2);
      ASSERT_EQ(Read(table, {-1, 0}),
                (taken ? std::vector<float>{0, 1} : std::vector<float>{7, 7}));
    }
  }
  ASSERT_GT(refused, 0);
}

TEST(OutOfMemoryTest, WhereverMemoryRunsOutAFullTableLosesNoKeyAndEvictsTheRightOnesLater) {
  TableOptions options = Options(1);
  options.capacity = 3000;
  options.when_full = WhenFull::kLru;
  int refused = 0;
  for (int64_t allowed = 0, left = -1; left < 0; ++allowed) {
    SCOPED_TRACE(Text(allowed, " allocations"));
    HostTable table(options);
    for (int64_t first = 0; first <= 3000; first += 500) {
      Assign(table, KeyRange(first, 500), std::vector<float>(500));
    }
    const Contents before = ContentsOf(table);
    const Looked looked = Look(table, Batch::Unpooled(KeyRange(3500, 500)));
    const std::vector<KeyGradient> gradients = {looked.Gradient()};
    std::vector<Table::Update> updates = {{&table, &gradients, 1}};
    bool stepped = true;
    allocations_left = allowed;
    try {
      Table::ApplyAll(std::move(updates), {});
    } catch (const std::bad_alloc&) {
      stepped = false;
    }
    left = std::exchange(allocations_left, INT64_MAX);
    if (!stepped) {
      ++refused;
      ASSERT_TRUE(ContentsOf(table).rows == before.rows);
      Apply(table, gradients);
    }
    ASSERT_EQ(table.stats().keys, 3000);
    ASSERT_EQ(ContentsOf(table).rows.begin()->first, 1000);
  }
  ASSERT_GT(refused, 0);
}

}  // namespace
}  // namespace mxrec::testing
