#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include "cc/core/base/function_ref.h"

namespace mxrec {

// Runs tasks on the calling thread and on threads borrowed from someone else's pool.
//
// The caller takes tasks too and never waits for a helper that has not started, so a call made
// under a lock finishes even when the whole pool is blocked on that lock. Nor does a call fail
// for lack of memory, unless its task does: a step relies on that once it has changed a row.
class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  using Task = FunctionRef<void(int64_t)>;
  using RunAll = std::function<void(int64_t count, const Task&)>;

  Workers() = default;
  Workers(int threads, Schedule schedule) : threads_(threads), schedule_(std::move(schedule)) {}
  // Divides work as for that many threads, but has `run_all` do what For does. For simulations.
  static Workers Pretending(int threads, RunAll run_all);

  int threads() const { return threads_; }
  // How many tasks keep every thread busy until near the end.
  int64_t tasks() const { return threads_ > 1 ? 4 * threads_ : 1; }
  // `usual` items a task, or down to a quarter of that where there would be too few tasks.
  int64_t Grain(int64_t count, int64_t usual) const {
    return count <= usual ? usual : std::clamp((count - 1) / tasks() + 1, usual / 4 + 1, usual);
  }

  // Calls task(0) to task(count - 1), each once. If any throws, one exception is rethrown here.
  void For(int64_t count, const Task& task) const;

  // Calls task(begin, end) on pieces of [0, count) that hold at most `grain` items.
  void ForRanges(int64_t count, int64_t grain,
                 const FunctionRef<void(int64_t, int64_t)>& task) const;

  // Runs jobs that can each use workers. `size` gives a job's number of ids, which must not change.
  // All threads work on a large job together, but take small ones whole, which spares the cost of
  // sharing each.
  void Share(int64_t count, const FunctionRef<int64_t(int64_t)>& size,
             const FunctionRef<void(int64_t, const Workers&)>& job) const;

 private:
  int threads_ = 1;
  Schedule schedule_;
  RunAll run_all_;
};

// How many rows of `dim` values make a task: long enough to hide the cost of starting it, and
// short enough that threads finish together.
constexpr int64_t RowsPerTask(int64_t dim) { return 1 + (1 << 17) / (dim + 32); }

}  // namespace mxrec
