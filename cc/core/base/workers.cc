#include "cc/core/base/workers.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <new>
#include <thread>

namespace mxrec {
namespace {

// Shared with the helpers, one of which may start after For has returned. Such a helper finds no
// task left and so never touches `task`.
struct Job {
  Job(int64_t count, const std::function<void(int64_t)>* task) : count(count), task(task) {}

  void Work() {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      try {
        if (!failed.load(std::memory_order_relaxed)) (*task)(i);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
      done.fetch_add(1, std::memory_order_release);
    }
  }

  const int64_t count;
  const std::function<void(int64_t)>* const task;
  std::atomic<int64_t> next{0};
  std::atomic<int64_t> done{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
};

}  // namespace

Workers Workers::Pretending(int threads, RunAll run_all) {
  Workers workers(threads, {});
  workers.run_all_ = std::move(run_all);
  return workers;
}

void Workers::For(int64_t count, const Task& task) const {
  if (run_all_) return run_all_(count, task);
  const int64_t helpers = std::min<int64_t>(threads_, count) - 1;
  std::shared_ptr<Job> job;
  try {
    if (helpers > 0) job = std::make_shared<Job>(count, &task);
    for (int64_t i = 0; i < helpers; ++i) schedule_([job] { job->Work(); });
  } catch (const std::bad_alloc&) {
    // Helpers may already be running, so the job has to finish, with fewer of them.
  }
  if (!job) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  job->Work();
  // What is left is at most one short task a helper: less than sleeping and waking would cost.
  while (job->done.load(std::memory_order_acquire) < count) std::this_thread::yield();
  if (job->error) std::rethrow_exception(std::exchange(job->error, nullptr));
}

void Workers::ForRanges(int64_t count, int64_t grain,
                        const FunctionRef<void(int64_t, int64_t)>& task) const {
  For((count + grain - 1) / grain,
      [&](int64_t i) { task(i * grain, std::min(count, (i + 1) * grain)); });
}

void Workers::Share(int64_t count, const FunctionRef<int64_t(int64_t)>& size,
                    const FunctionRef<void(int64_t, const Workers&)>& job) const {
  // A job is small, and gets one thread, if the others can keep the rest busy meanwhile. Below the
  // second size, it has too few tasks for many threads anyway.
  constexpr int64_t kWorthAThread = 2048, kWorthMany = 16384;
  int64_t total = 0;
  for (int64_t i = 0; i < count; ++i) total += size(i);
  const int64_t largest_small =
      total >= kWorthAThread
          ? std::max({total / (4 * threads_), std::min(total / (2 * threads_), 4 * kWorthMany),
                      std::min(total / 8, kWorthMany)})
          : -1;
  bool any_small = false;
  for (int64_t i = 0; i < count; ++i) {
    if (size(i) > largest_small) {
      job(i, *this);
    } else {
      any_small = true;
    }
  }
  // The larger ones go first, so that the threads finish together.
  constexpr int kClasses = 3;
  const auto class_of = [&](int64_t i) {
    return (size(i) <= largest_small / 2) + (size(i) <= largest_small / 8);
  };
  For(any_small ? kClasses * count : 0, [&](int64_t turn) {
    const int64_t i = turn % count;
    if (size(i) <= largest_small && class_of(i) == turn / count) job(i, {});
  });
}

}  // namespace mxrec
