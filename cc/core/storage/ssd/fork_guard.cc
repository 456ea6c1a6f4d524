#include "cc/core/storage/ssd/fork_guard.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace mxrec {

ForkGuard::ForkGuard() : owner_(getpid()) {
  void* const page = mmap(nullptr, sizeof *shared_writes_, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  shared_writes_ = new (page) std::atomic<uint64_t>(writes_);
}

ForkGuard::~ForkGuard() { munmap(shared_writes_, sizeof *shared_writes_); }

bool ForkGuard::IsOwner() const { return getpid() == owner_; }

}  // namespace mxrec
