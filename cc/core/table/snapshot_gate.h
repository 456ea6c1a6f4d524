#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

namespace mxrec {

// Where a call waits for the thread that reads a table's snapshot. The caller must hold no table's
// lock, because that thread needs them. A forked process has no such thread, and never waits.
class SnapshotGate {
 public:
  enum State {
    kOpen,     // no call waits
    kHasRoom,  // only those that the snapshot cannot outlast
    kFull,     // every change
  };

  void Set(State state) {
    if (state == state_) return;
    const std::lock_guard lock(mutex_);
    process_ = getpid();
    state_ = state;
    changed_.notify_all();
  }

  void AwaitRoom() const { Await(kHasRoom); }
  void AwaitEnd() const { Await(kOpen); }

 private:
  void Await(State most) const {
    if (state_ <= most || process_ != getpid()) return;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return state_ <= most; });
  }

  std::atomic<State> state_{kOpen};
  std::atomic<pid_t> process_{0};
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
};

}  // namespace mxrec
