#include "cc/core/table/victim_queue.h"

#include <algorithm>
#include <array>
#include <new>

#include "cc/core/base/buffer.h"
#include "cc/core/base/prefetch.h"

namespace mxrec {
namespace {

constexpr int64_t kSamples = 2048;
constexpr int64_t kListedShare = 16;
constexpr int64_t kRowsPerScan = 1 << 16;
constexpr size_t kAhead = 16;

}  // namespace

int64_t VictimQueue::bytes() const {
  int64_t room = 0;
  for (const Level& level : levels_) room += level.entries.capacity();
  return room * sizeof(Entry);
}

void VictimQueue::Take(const RowStore& store, int64_t most, const Workers& workers,
                       std::vector<Row>& rows) {
  for (const size_t before = rows.size(); rows.size() == before;) {
    while (levels_.size() > 1 && levels_.back().entries.empty()) levels_.pop_back();
    if (levels_.empty() || levels_.back().entries.empty()) {
      if (!levels_.empty() && levels_[0].ceiling == kEnd) return;
      Scan(store, workers);
      continue;
    }
    const std::vector<Entry> lowest = Pop(most);
    for (size_t i = 0; i < lowest.size(); ++i) {
      if (i + kAhead < lowest.size()) {
        PrefetchLine(&store.Score(lowest[i + kAhead].row));
        PrefetchLine(store.keys().At<int64_t>(lowest[i + kAhead].row));
      }
      const Row row = lowest[i].row;
      if (!store.IsLive(row)) continue;
      const Rank listed = lowest[i].rank, rank = RankOf(store, row);
      if (rank == listed) {
        rows.push_back(row);
      } else if (static_cast<uint64_t>(rank) == static_cast<uint64_t>(listed)) {
        Push({rank, row});
      }
    }
  }
}

void VictimQueue::Offer(const RowStore& store, RowList list) try {
  int64_t entries = 0;
  for (const Level& level : levels_) entries += level.entries.size();
  // Those of keys that were removed by other means pile up while nothing is taken.
  if (entries > most_entries_ + list.count) Clear();
  if (levels_.empty()) return;
  const int64_t highest = levels_[0].ceiling >> 64;
  for (int64_t i = 0; i < list.count; ++i) {
    const Row row = list.rows[i];
    if (store.Score(row) <= highest && store.IsLive(row)) Push({RankOf(store, row), row});
  }
} catch (const std::bad_alloc&) {
  Clear();
}

void VictimQueue::Push(Entry entry) {
  for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
    if (entry.rank < level->ceiling) return level->entries.push_back(entry);
  }
}

std::vector<VictimQueue::Entry> VictimQueue::Pop(int64_t most) {
  while (static_cast<int64_t>(levels_.back().entries.size()) > most) {
    std::vector<Entry>& upper = levels_.back().entries;
    std::array<Rank, 5> some;
    for (size_t i = 0; i < some.size(); ++i) {
      some[i] = upper[Mix64(upper.size() + i) % upper.size()].rank;
    }
    std::sort(some.begin(), some.end());
    const Rank pivot = some[some.size() / 2];
    const auto is_lower = [pivot](const Entry& entry) { return entry.rank < pivot; };
    const size_t count = std::count_if(upper.begin(), upper.end(), is_lower);
    if (count == 0) {
      const auto is_least = [pivot](const Entry& entry) { return entry.rank == pivot; };
      const auto least = std::find_if(upper.begin(), upper.end(), is_least);
      const Entry found = std::exchange(*least, upper.back());
      upper.pop_back();
      return {found};
    }
    // Each is written to both sides and stays on one, which needs no branch and keeps the order.
    std::vector<Entry> lower(count + 1);
    Entry *low = lower.data(), *high = upper.data();
    for (const Entry entry : upper) {
      *low = *high = entry;
      low += is_lower(entry), high += !is_lower(entry);
    }
    lower.pop_back();
    upper.resize(upper.size() - count);
    levels_.push_back({pivot, std::move(lower)});
  }
  return std::exchange(levels_.back().entries, {});
}

void VictimQueue::Scan(const RowStore& store, const Workers& workers) {
  const Rank floor = levels_.empty() ? 0 : levels_[0].ceiling;
  const int64_t end = store.end();
  std::vector<Rank> sample;
  int64_t live = 0;
  for (int64_t i = 0; i < kSamples && end > kSamples; ++i) {
    const Row row = Mix64(i) % end;
    live += store.IsLive(row);
    if (store.IsLive(row) && RankOf(store, row) > floor) sample.push_back(RankOf(store, row));
  }
  Rank ceiling = kEnd;
  if (const size_t listed = live / kListedShare; listed < sample.size()) {
    std::nth_element(sample.begin(), sample.begin() + listed, sample.end());
    ceiling = std::min(kEnd, sample[listed]);
  }

  std::vector<std::vector<Entry>> parts(end / kRowsPerScan + 1);
  workers.ForRanges(end, kRowsPerScan, [&](int64_t first, int64_t last) {
    const SlabArray::View scores = store.scores();
    const int64_t highest = ceiling >> 64;
    const Buffer<Row> low = Uninitialized<Row>(last - first);
    size_t count = 0;
    for (int64_t row = first; row < last; ++row) {
      low[count] = row;
      count += *scores.At<int64_t>(row) <= highest;
    }
    std::vector<Entry>& part = parts[first / kRowsPerScan];
    part.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      if (i + kAhead < count) PrefetchLine(store.keys().At<int64_t>(low[i + kAhead]));
      const Rank rank = RankOf(store, low[i]);
      if (rank >= floor && rank < ceiling && store.IsLive(low[i])) part.push_back({rank, low[i]});
    }
  });
  size_t total = 0;
  for (const std::vector<Entry>& part : parts) total += part.size();
  levels_ = {{ceiling, {}}};
  levels_[0].entries.reserve(total);
  for (const std::vector<Entry>& part : parts) {
    levels_[0].entries.insert(levels_[0].entries.end(), part.begin(), part.end());
  }
  most_entries_ = kSamples + store.size() / 4;
}

}  // namespace mxrec
