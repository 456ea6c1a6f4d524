#include "cc/core/table/pending_keys.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <tuple>

#include "cc/core/base/prefetch.h"

namespace mxrec {
namespace {

constexpr double kMaxLoad = 0.87;
constexpr double kGrowth = 1.2;
// Well below that, so that a segment does not shrink only to grow again.
constexpr double kMinLoad = 0.25;

// Each segment climbs a ladder of sizes of its own, so they do not all grow in the same few steps.
size_t SlotsFor(int64_t entries, int segment) {
  if (entries == 0) return 0;
  const double offset = 1.0 * segment / PendingKeys::kSegments;
  const double rung = std::ceil(std::log(entries / kMaxLoad) / std::log(kGrowth) - offset);
  return std::pow(kGrowth, rung + offset) + 1;
}

}  // namespace

int64_t PendingKeys::bytes() const {
  int64_t slots = 0;
  for (const Segment& segment : segments_) slots += segment.slots.size();
  return slots * sizeof(Entry);
}

size_t PendingKeys::Probe(const Segment& segment, int64_t key) const {
  size_t slot = Home(segment, key);
  while (segment.slots[slot].count != 0 && segment.slots[slot].key != key) {
    if (++slot == segment.slots.size()) slot = 0;
  }
  return slot;
}

const PendingKeys::Entry* PendingKeys::Find(int64_t key) const {
  const Segment& segment = segments_[SegmentOf(key)];
  if (segment.size == 0) return nullptr;
  const Entry& entry = segment.slots[Probe(segment, key)];
  return entry.count != 0 ? &entry : nullptr;
}

void PendingKeys::Prefetch(int64_t key) const {
  const Segment& segment = segments_[SegmentOf(key)];
  const auto home = reinterpret_cast<uintptr_t>(segment.slots.data() + Home(segment, key));
  for (const int line : {0, 64, 128}) PrefetchLine(reinterpret_cast<void*>(home + line));
}

void PendingKeys::Resize(Segment& segment, int64_t entries) const {
  Segment resized{std::vector<Entry>(SlotsFor(entries, &segment - segments_.data())), segment.size};
  for (const Entry& entry : segment.slots) {
    if (entry.count != 0) resized.slots[Probe(resized, entry.key)] = entry;
  }
  segment = std::move(resized);
}

void PendingKeys::Reserve(const std::vector<Entry>& entries) {
  std::array<int64_t, kSegments> more{};
  for (const Entry& entry : entries) ++more[SegmentOf(entry.key)];
  for (int i = 0; i < kSegments; ++i) {
    const int64_t needed = segments_[i].size + more[i];
    if (needed > kMaxLoad * segments_[i].slots.size()) Resize(segments_[i], needed);
  }
}

void PendingKeys::Put(const Entry& entry) {
  Segment& segment = segments_[SegmentOf(entry.key)];
  Entry& slot = segment.slots[Probe(segment, entry.key)];
  Announce(segment, {entry.key, slot.time, slot.count});
  segment.size += slot.count == 0;
  size_ += slot.count == 0;
  slot = entry;
}

// Later entries move back into the gap wherever a probe for them would cross it.
void PendingKeys::EraseAt(Segment& segment, size_t gap) {
  Announce(segment, segment.slots[gap]);
  const size_t slots = segment.slots.size();
  const auto distance = [slots](size_t from, size_t to) { return to - from + (to < from) * slots; };
  for (size_t next = gap;;) {
    if (++next == slots) next = 0;
    const Entry entry = segment.slots[next];
    if (entry.count == 0) break;
    if (distance(Home(segment, entry.key), next) < distance(gap, next)) continue;
    segment.slots[gap] = entry;
    gap = next;
  }
  segment.slots[gap].count = 0;
  --segment.size;
  --size_;
}

bool PendingKeys::Erase(int64_t key) {
  const Entry* const entry = Find(key);
  Segment& segment = segments_[SegmentOf(key)];
  if (entry != nullptr) EraseAt(segment, entry - segment.slots.data());
  return entry != nullptr;
}

void PendingKeys::EraseIf(const FunctionRef<bool(const Entry&)>& condition) {
  for (Segment& segment : segments_) {
    // Upwards, as an erasure moves entries down: none that is still unseen can slip behind.
    for (size_t slot = 0; slot < segment.slots.size(); ++slot) {
      while (segment.slots[slot].count != 0 && condition(segment.slots[slot]))
        EraseAt(segment, slot);
    }
    try {
      if (segment.size < kMinLoad * segment.slots.size()) Resize(segment, segment.size);
    } catch (const std::bad_alloc&) {
      // The segment works as well at its old size.
    }
  }
}

void PendingKeys::DropOldest(int64_t most, const FunctionRef<void(int64_t key)>& dropped) try {
  const auto rank = [](const Entry& entry) {
    return std::tuple(int64_t{entry.time}, uint32_t{entry.count}, Mix64(entry.key));
  };
  // The cut is placed by the keys whose hashes end in some zeros, about a thousand of them.
  uint64_t mask = 0;
  while (size_ > most && static_cast<uint64_t>(size_) >> 11 > mask) mask = 2 * mask + 1;
  for (; size_ > most; mask /= 2) {
    std::vector<decltype(rank({}))> sample;
    for (const Segment& segment : segments_) {
      for (const Entry& entry : segment.slots) {
        if ((Mix64(entry.key) & mask) == 0 && entry.count != 0) sample.push_back(rank(entry));
      }
    }
    if (sample.empty()) continue;
    const auto last =
        sample.begin() + static_cast<size_t>((sample.size() - 1) * (1 - 0.75 * most / size_));
    std::nth_element(sample.begin(), last, sample.end());
    EraseIf([&](const Entry& entry) {
      if (rank(entry) > *last) return false;
      dropped(entry.key);
      return true;
    });
  }
} catch (const std::bad_alloc&) {
  // The next step tries again.
}

void PendingKeys::SetTimes(const FunctionRef<int64_t(const Entry&)>& time_of) {
  for (Segment& segment : segments_) {
    for (Entry& entry : segment.slots) {
      if (entry.count == 0) continue;
      Announce(segment, entry);
      entry.time = time_of(entry);
    }
  }
}

void PendingKeys::AppendSegment(int segment, std::vector<Entry>& entries) const {
  for (const Entry& entry : segments_[segment].slots) {
    if (entry.count != 0) entries.push_back(entry);
  }
}

}  // namespace mxrec
