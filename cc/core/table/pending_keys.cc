#include "cc/core/table/pending_keys.h"

#include <cmath>
#include <new>

#include "cc/core/base/prefetch.h"

namespace mxrec {
namespace {

constexpr double kMaxLoad = 0.87;
constexpr double kGrowth = 1.2;
// Well below that, so that a shard does not shrink only to grow again.
constexpr double kMinLoad = 0.25;

// Each shard climbs a ladder of sizes of its own, so they do not all grow in the same few steps.
size_t SlotsFor(int64_t entries, int shard) {
  if (entries == 0) return 0;
  const double offset = 1.0 * shard / PendingKeys::kShards;
  const double rung = std::ceil(std::log(entries / kMaxLoad) / std::log(kGrowth) - offset);
  return std::pow(kGrowth, rung + offset) + 1;
}

}  // namespace

int64_t PendingKeys::bytes() const {
  int64_t slots = 0;
  for (const Shard& shard : shards_) slots += shard.slots.size();
  return slots * sizeof(Entry);
}

size_t PendingKeys::Probe(const Shard& shard, int64_t key) const {
  size_t slot = Home(shard, key);
  while (shard.slots[slot].count != 0 && shard.slots[slot].key != key) {
    if (++slot == shard.slots.size()) slot = 0;
  }
  return slot;
}

const PendingKeys::Entry* PendingKeys::Find(int64_t key) const {
  const Shard& shard = shards_[ShardOf(key)];
  if (shard.size == 0) return nullptr;
  const Entry& entry = shard.slots[Probe(shard, key)];
  return entry.count != 0 ? &entry : nullptr;
}

void PendingKeys::Prefetch(int64_t key) const {
  const Shard& shard = shards_[ShardOf(key)];
  const auto home = reinterpret_cast<uintptr_t>(shard.slots.data() + Home(shard, key));
  for (const int line : {0, 64, 128}) PrefetchLine(reinterpret_cast<void*>(home + line));
}

void PendingKeys::Resize(Shard& shard, int64_t entries) const {
  Shard resized{std::vector<Entry>(SlotsFor(entries, &shard - shards_.data())), shard.size};
  for (const Entry& entry : shard.slots) {
    if (entry.count != 0) resized.slots[Probe(resized, entry.key)] = entry;
  }
  shard = std::move(resized);
}

void PendingKeys::Reserve(const std::vector<Entry>& entries) {
  std::array<int64_t, kShards> more{};
  for (const Entry& entry : entries) ++more[ShardOf(entry.key)];
  for (int i = 0; i < kShards; ++i) {
    const int64_t needed = shards_[i].size + more[i];
    if (needed > kMaxLoad * shards_[i].slots.size()) Resize(shards_[i], needed);
  }
}

void PendingKeys::Put(const Entry& entry) {
  Shard& shard = shards_[ShardOf(entry.key)];
  Entry& slot = shard.slots[Probe(shard, entry.key)];
  shard.size += slot.count == 0;
  size_ += slot.count == 0;
  slot = entry;
}

// Later entries move back into the gap wherever a probe for them would cross it.
void PendingKeys::EraseAt(Shard& shard, size_t gap) {
  const size_t slots = shard.slots.size();
  const auto distance = [slots](size_t from, size_t to) { return to - from + (to < from) * slots; };
  for (size_t next = gap;;) {
    if (++next == slots) next = 0;
    const Entry entry = shard.slots[next];
    if (entry.count == 0) break;
    if (distance(Home(shard, entry.key), next) < distance(gap, next)) continue;
    shard.slots[gap] = entry;
    gap = next;
  }
  shard.slots[gap].count = 0;
  --shard.size;
  --size_;
}

bool PendingKeys::Erase(int64_t key) {
  const Entry* const entry = Find(key);
  Shard& shard = shards_[ShardOf(key)];
  if (entry != nullptr) EraseAt(shard, entry - shard.slots.data());
  return entry != nullptr;
}

void PendingKeys::EraseIf(const FunctionRef<bool(const Entry&)>& condition) {
  for (Shard& shard : shards_) {
    // Upwards, as an erasure moves entries down: none that is still unseen can slip behind.
    for (size_t slot = 0; slot < shard.slots.size(); ++slot) {
      while (shard.slots[slot].count != 0 && condition(shard.slots[slot])) EraseAt(shard, slot);
    }
    try {
      if (shard.size < kMinLoad * shard.slots.size()) Resize(shard, shard.size);
    } catch (const std::bad_alloc&) {
      // The shard works as well at its old size.
    }
  }
}

void PendingKeys::SetTimes(const FunctionRef<int64_t(const Entry&)>& time_of) {
  for (Shard& shard : shards_) {
    for (Entry& entry : shard.slots) {
      if (entry.count != 0) entry.time = time_of(entry);
    }
  }
}

void PendingKeys::AppendShard(int shard, std::vector<Entry>& entries) const {
  for (const Entry& entry : shards_[shard].slots) {
    if (entry.count != 0) entries.push_back(entry);
  }
}

}  // namespace mxrec
