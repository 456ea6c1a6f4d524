// One table under several threads. These tests find most under a thread sanitizer.
#include <atomic>
#include <thread>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {
namespace {

constexpr int kDim = 24;

bool AllEqual(const std::vector<float>& values) {
  return std::adjacent_find(values.begin(), values.end(), std::not_equal_to<>()) == values.end();
}

// Calls write(0) to write(writes - 1) while three threads keep reading, and counts the reads that
// return false. Each write waits for a read to end, so that the two interleave on any scheduler.
int BadReads(int writes, const std::function<void(int)>& write, const std::function<bool()>& read) {
  std::atomic<bool> done{false};
  std::atomic<int> reads{0}, bad{0};
  std::vector<std::thread> readers;
  for (int i = 0; i < 3; ++i) {
    readers.emplace_back([&] {
      for (; !done; ++reads) bad += !read();
    });
  }
  for (int i = 0; i < writes; ++i) {
    for (const int seen = reads; reads == seen;) std::this_thread::yield();
    write(i);
  }
  done = true;
  for (std::thread& reader : readers) reader.join();
  return bad;
}

TEST(TableThreadsTest, ALookupSeesAllOfAStepOrNoneOfIt) {
  ThreadPool pool(2);
  const Workers workers = pool.workers();
  HostTable table(Options(kDim));
  const Batch batch = Batch::Unpooled(KeyRange(0, 3 * RowsPerTask(kDim)));
  const std::vector<float> ones(batch.size() * kDim, 1);
  const auto write = [&](int) { Train(table, batch.ids, ones, 1, workers); };
  const auto read = [&] { return AllEqual(Look(table, batch, {}, workers).out); };
  ASSERT_EQ(BadReads(30, write, read), 0);
  ASSERT_EQ(Read(table, batch.ids), std::vector<float>(ones.size(), -30));
}

TEST(TableThreadsTest, ALookupNeverSeesAnotherKeysRowWhileKeysComeAndGo) {
  // The table grows past several splits of its index while freed rows pass to other keys.
  constexpr int kGroup = 1000, kGroups = 40;
  HostTable table(Options(kDim));
  const auto write = [&](int group) {
    const std::vector<int64_t> keys = KeyRange(group * kGroup, kGroup);
    std::vector<float> upstream;
    for (const int64_t key : keys) upstream.insert(upstream.end(), kDim, -key);
    Train(table, keys, upstream);
    if (group % 2 == 1) Remove(table, KeyRange((group - 1) * kGroup, kGroup));
    if (group % 16 == 15) Load(table, Save(table));
  };
  std::vector<int64_t> watched;
  for (int64_t key = 1; key < kGroups * kGroup; key += 37) watched.push_back(key);
  const auto read = [&] {
    const std::vector<float> out = Read(table, watched);
    for (size_t i = 0; i < out.size(); ++i) {
      if (out[i] != out[i / kDim * kDim] || (out[i] != 0 && out[i] != watched[i / kDim]))
        return false;
    }
    return true;
  };
  ASSERT_EQ(BadReads(kGroups, write, read), 0);
  ASSERT_EQ(table.stats().keys, kGroups * kGroup / 2);
}

TEST(TableThreadsTest, AnExportMatchesTheStepCountThatComesWithIt) {
  HostTable table(Options(kDim));
  const std::vector<int64_t> keys = KeyRange(0, 500);
  const auto write = [&](int) { Train(table, keys, std::vector<float>(500 * kDim, -1)); };
  const auto read = [&] {
    const Saved saved = Save(table);
    const int64_t step = saved.counters.step;
    return saved.values == std::vector<float>(step == 0 ? 0 : 500 * kDim, step);
  };
  ASSERT_EQ(BadReads(50, write, read), 0);
}

}  // namespace
}  // namespace mxrec::testing
