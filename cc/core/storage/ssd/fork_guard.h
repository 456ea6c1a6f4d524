#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>

namespace mxrec {

// A forked process shares its parent's files, but has only a copy of what says where things lie in
// them. So it must never write, and what it reads holds only until the parent next does.
class ForkGuard {
 public:
  // Throws std::bad_alloc.
  ForkGuard();
  ~ForkGuard();
  ForkGuard(const ForkGuard&) = delete;

  // Whether this is the process that made the guard.
  bool IsOwner() const;
  // The owner calls this before it writes.
  void NoteWrite() { *shared_writes_ = ++writes_; }
  // After a read: whether the files are still as this process knows them.
  bool IsCurrent() const { return *shared_writes_ == writes_; }

 private:
  const pid_t owner_;
  uint64_t writes_ = 0;                   // a fork copies this count,
  std::atomic<uint64_t>* shared_writes_;  // and shares this one
};

}  // namespace mxrec
