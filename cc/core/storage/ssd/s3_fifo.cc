#include "cc/core/storage/ssd/s3_fifo.h"

#include <utility>

namespace mxrec {

void S3Fifo::Push(Queue& queue, Row frame) {
  const int lane = (queue.popped + queue.size) % Queue::kLanes;
  (queue.size++ < Queue::kLanes ? queue.heads[lane] : At(queue.tails[lane]).next) = frame;
  queue.tails[lane] = frame;
  At(frame).queued = true;
}

Row S3Fifo::Pop(Queue& queue) {
  Row& head = queue.heads[queue.popped++ % Queue::kLanes];
  const Row frame = std::exchange(head, At(head).next);
  if (queue.size-- > Queue::kLanes) Prefetch(head);
  At(frame).queued = false;
  return frame;
}

void S3Fifo::Enter(Row frame, bool returning) {
  Frame& f = At(frame);
  f.call = call_ - 1;
  f.uses = 0;
  f.vacant = false;
  // A vacated frame that no search has reached yet keeps its place.
  if (!f.queued) Push(returning ? main_ : probation_, frame);
}

void S3Fifo::Restart(int64_t used, int64_t frames) {
  probation_ = main_ = {};
  for (int64_t frame = 0; frame < frames; ++frame) At(frame) = {};
  for (int64_t frame = 0; frame < used; ++frame) Enter(frame, /*returning=*/true);
  frames_.Release(used, frames);
}

void S3Fifo::TakeVictims(size_t count, int64_t arriving, std::vector<Row>& victims) {
  Queue pinned_on_probation, pinned_in_main;
  while (victims.size() < count && probation_.size + main_.size > 0) {
    const bool crowded = 10 * (probation_.size + pinned_on_probation.size + arriving) > capacity_;
    const bool on_probation = main_.size == 0 || (probation_.size > 0 && crowded);
    const Row frame = Pop(on_probation ? probation_ : main_);
    Frame& f = At(frame);
    if (f.vacant) continue;
    if (f.call == call_) {
      Push(on_probation && f.uses <= 1 ? pinned_on_probation : pinned_in_main, frame);
    } else if (f.uses > (on_probation ? 1 : 0)) {
      --f.uses;
      Push(main_, frame);
    } else {
      victims.push_back(frame);
    }
  }
  while (pinned_on_probation.size > 0) Push(probation_, Pop(pinned_on_probation));
  while (pinned_in_main.size > 0) Push(main_, Pop(pinned_in_main));
}

}  // namespace mxrec
