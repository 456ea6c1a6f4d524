#include "cc/core/base/workers.h"

#include <atomic>
#include <new>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {
namespace {

// The counts are plain ints, so a thread sanitizer also sees whether For publishes its tasks'
// writes.
void CheckEachTaskRunsOnce(const Workers& workers, int64_t count) {
  std::vector<int> runs(count);
  workers.For(count, [&](int64_t i) { ++runs.at(i); });
  ASSERT_EQ(runs, std::vector<int>(count, 1));
}

TEST(WorkersTest, EachTaskRunsOnceWithAnyNumberOfThreads) {
  for (const int helpers : {0, 1, 7}) {
    ThreadPool pool(helpers);
    for (const int64_t count : {0, 1, 2, 5, 10000}) CheckEachTaskRunsOnce(pool.workers(), count);
  }
  CheckEachTaskRunsOnce(Workers(), 5);
}

TEST(WorkersTest, RangesCoverEachItemOnceWithinTheGrain) {
  ThreadPool pool(2);
  for (const int64_t count : {0, 1, 6, 7, 8, 700}) {
    std::vector<int> runs(count);
    std::atomic<int> misshapen{0};
    pool.workers().ForRanges(count, 7, [&](int64_t begin, int64_t end) {
      misshapen += begin >= end || end - begin > 7;
      for (int64_t i = begin; i < end; ++i) ++runs.at(i);
    });
    ASSERT_EQ(runs, std::vector<int>(count, 1));
    ASSERT_EQ(misshapen.load(), 0);
  }
}

TEST(WorkersTest, AHelpersExceptionReachesTheCaller) {
  ThreadPool pool(1);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> helped{false};
  const auto task = [&](int64_t) {
    if (std::this_thread::get_id() != caller) {
      helped = true;
      Fail(Error::Code::kDataLoss, "from a helper");
    }
    while (!helped) std::this_thread::yield();
  };
  ASSERT_ERROR(Code::kDataLoss, "from a helper", pool.workers().For(2, task));
  CheckEachTaskRunsOnce(pool.workers(), 100);
}

TEST(WorkersTest, NoTaskIsStillRunningWhenAnExceptionIsRethrown) {
  for (const int helpers : {0, 3}) {
    ThreadPool pool(helpers);
    for (int round = 0; round < 50; ++round) {
      std::atomic<int> running{0};
      const auto task = [&](int64_t i) {
        if (i % 4 == 3) FailInvalid("task ", i);
        ++running;
        std::this_thread::yield();
        --running;
      };
      ASSERT_ERROR(Code::kInvalidArgument, "task ", pool.workers().For(16, task));
      ASSERT_EQ(running.load(), 0);
    }
  }
}

TEST(WorkersTest, TheCallerFinishesAloneAndLateHelpersDoNothing) {
  std::vector<std::function<void()>> waiting;
  const Workers workers(4, [&](std::function<void()> helper) { waiting.push_back(helper); });
  int runs = 0;
  workers.For(10, [&](int64_t) { ++runs; });
  ASSERT_EQ(runs, 10);
  ASSERT_EQ(waiting.size(), 3);
  for (const auto& helper : waiting) helper();
  ASSERT_EQ(runs, 10);
}

TEST(WorkersTest, APoolMayRunHelpersInlineOrHaveNoMemoryForThem) {
  CheckEachTaskRunsOnce(Workers(4, [](std::function<void()> helper) { helper(); }), 10);
  CheckEachTaskRunsOnce(Workers(4, [](std::function<void()>) { throw std::bad_alloc(); }), 10);
}

TEST(WorkersTest, ATaskMayUseThePoolThatRunsIt) {
  ThreadPool pool(2);
  const Workers workers = pool.workers();
  std::vector<int> runs(64);
  workers.For(8, [&](int64_t i) { workers.For(8, [&](int64_t j) { ++runs[8 * i + j]; }); });
  ASSERT_EQ(runs, std::vector<int>(64, 1));
}

}  // namespace
}  // namespace mxrec::testing
