#include "cc/core/storage/ssd/cached_reads.h"

#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace mxrec {
namespace {

struct Context {
  ~Context() { Close(); }
  void Close() {
    if (id != 0) syscall(SYS_io_destroy, id);
    id = 0;
  }
  aio_context_t id = 0;
};

}  // namespace

std::bitset<kMostCachedReads> ReadCached(const FilePlace* places, int count, int64_t bytes,
                                         char* to) {
  thread_local Context context;
  std::bitset<kMostCachedReads> done;
  if (context.id == 0 && syscall(SYS_io_setup, kMostCachedReads, &context.id) != 0) return done;

  iocb requests[kMostCachedReads], *list[kMostCachedReads];
  for (int i = 0; i < count; ++i) {
    iocb& request = *(list[i] = &requests[i]) = {};
    request.aio_data = i;
    request.aio_lio_opcode = IOCB_CMD_PREAD;
    request.aio_rw_flags = RWF_NOWAIT;
    request.aio_fildes = places[i].descriptor;
    request.aio_offset = places[i].offset;
    request.aio_buf = reinterpret_cast<uintptr_t>(to + i * bytes);
    request.aio_nbytes = bytes;
  }
  int64_t left = syscall(SYS_io_submit, context.id, int64_t{count}, list);
  // A forked process has its parent's number, and no context.
  if (left < 0 && errno == EINVAL) context.Close();
  while (left > 0) {
    io_event events[kMostCachedReads];
    const int64_t got = syscall(SYS_io_getevents, context.id, left, left, events, nullptr);
    if (got < 0 && errno != EINTR) {
      context.Close();  // which waits for the rest
      break;
    }
    for (int64_t i = 0; i < got; ++i, --left) done[events[i].data] = events[i].res == bytes;
  }
  return done;
}

}  // namespace mxrec
