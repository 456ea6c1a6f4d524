#pragma once

#include <cstdint>
#include <vector>

#include "cc/core/bags/bags.h"
#include "cc/core/base/prefetch.h"
#include "cc/core/base/slab_array.h"

namespace mxrec {

// Chooses which frames of a RAM tier give up their rows, by a variant of S3-FIFO.
//
// A row arrives on probation, in a queue that is held to a tenth of the frames. It joins the main
// queue if a second lookup uses it there, or if it returns soon after leaving. Victims come from
// the main queue only while probation is within its share, so a scan of cold keys cannot flush it.
class S3Fifo {
 public:
  explicit S3Fifo(int64_t capacity) : capacity_(capacity) {}

  // Throws std::bad_alloc. No other method throws.
  void Reserve(int64_t frames) { frames_.Reserve(frames); }
  static constexpr int64_t bytes_per_frame() { return sizeof(Frame); }

  // Frames that are pinned after this call are no victims until the next.
  void StartCall() { ++call_; }
  // `use` counts once a call towards keeping the row.
  void Pin(Row frame, bool use) {
    Frame& f = At(frame);
    f.uses += (f.call != call_) & use & (f.uses < kMostUses);
    f.call = call_;
  }
  void Prefetch(Row frame) const { PrefetchLine(&At(frame)); }

  // Whether a lookup used the frame's row, which was then given up on probation.
  bool WasUsed(Row frame) const { return At(frame).uses > 0; }

  // The frame has been given a new row.
  void Enter(Row frame, bool returning);
  // The frame has lost its row by other means than TakeVictims.
  void Vacate(Row frame) { At(frame).vacant = true; }
  // Of the `frames` so far, the first `used` now have rows, all in the main queue.
  void Restart(int64_t used, int64_t frames);
  // Moves frames from the queues to `victims`, which has room for `count`, as far as pins allow.
  // `arriving` rows are about to enter.
  void TakeVictims(size_t count, int64_t arriving, std::vector<Row>& victims);

 private:
  static constexpr uint8_t kMostUses = 7;
  struct Frame {
    Row next;
    uint32_t call;
    uint8_t uses;
    bool queued;
    bool vacant;
  };
  // Linked through the frames, in lanes that take turns, so that the next few can be prefetched.
  struct Queue {
    static constexpr int kLanes = 16;
    Row heads[kLanes] = {}, tails[kLanes] = {};
    int64_t popped = 0, size = 0;
  };

  Frame& At(Row frame) const { return *frames_.At<Frame>(frame); }
  void Push(Queue& queue, Row frame);
  Row Pop(Queue& queue);

  const int64_t capacity_;
  SlabArray frames_{sizeof(Frame)};
  Queue probation_, main_;
  uint32_t call_ = 0;
};

}  // namespace mxrec
