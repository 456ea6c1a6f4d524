#include "cc/core/storage/ssd/row_cache.h"

#include <algorithm>
#include <numeric>

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/base/prefetch.h"

namespace mxrec {
namespace {

constexpr int64_t kAhead = 24;
constexpr int64_t kIdsPerTask = 8192;
// An era passes each time that a sixteenth of the RAM tier has left it.
constexpr int64_t kErasPerTier = 16;
constexpr int64_t kEras = 0x7000;
// A planned fetch comes after at most two others, which write rows out too.
constexpr int64_t kFetchesPlanned = 3;

}  // namespace

RowCache::RowCache(RowMemory& memory, const DiskOptions& options)
    : memory_(memory),
      capacity_(options.ram_rows),
      files_(options.folders, memory.record_bytes(), options.table),
      policy_(capacity_) {}

int64_t RowCache::bytes() const {
  const int64_t frame = memory_.record_bytes() + S3Fifo::bytes_per_frame() + sizeof(Row);
  return frames_ * frame + rows_ * sizeof(Place) + files_.memory_bytes();
}

void RowCache::Reserve(int64_t count) {
  places_.Reserve(count);
  rows_ = std::max(rows_, count);
}

uint16_t RowCache::Era() const { return evictions_ / (1 + capacity_ / kErasPerTier) % kEras; }

bool RowCache::LeftRecently(Place place) const {
  return place.tag >= kGhost && (Era() + kEras - (place.tag - kGhost)) % kEras < kErasPerTier;
}

void RowCache::Free(Row frame) {
  RowIn(frame) = kNoRow;
  if (frame < capacity_) free_frames_.push_back(frame);  // Load has reserved the room.
}

void RowCache::Erase(Row row) {
  const Place place = std::exchange(PlaceOf(row), Place{0, kNowhere});
  if (place.tag >= kOnDisk) files_.Free(place.at);
  if (place.tag != kInRam) return;
  policy_.Vacate(place.at);
  Free(place.at);
}

void RowCache::Move(Row from, Row to) {
  const Place place = PlaceOf(to) = std::exchange(PlaceOf(from), Place{0, kNowhere});
  if (place.tag == kInRam) RowIn(place.at) = to;
}

void RowCache::Truncate(int64_t count) {
  places_.Release(count, std::exchange(rows_, count));
  // The policy forgets what it has learnt, which a few frames are not worth.
  const int64_t used = frames_ - free_frames_.size();
  if (frames_ > capacity_ || 4 * used > 3 * frames_) return;
  for (int64_t from = used, to = 0; from < frames_; ++from) {
    if (RowIn(from) == kNoRow) continue;
    while (RowIn(to) != kNoRow) ++to;
    memory_.Copy(from, to);
    PlaceOf(RowIn(to) = RowIn(from)).at = to;
  }
  memory_.Release(used, frames_);
  row_in_.Release(used, frames_);
  policy_.Restart(used, frames_);
  free_frames_.clear();
  frames_ = used;
}

int64_t RowCache::Locate(RowList list, Row* frames) const {
  const SlabArray::View places = places_.view();
  int64_t absent = 0;
  for (int64_t i = 0; i < list.count; ++i) {
    if (i + kAhead < list.count && list.rows[i + kAhead] < rows_) {
      PrefetchLine(places.At<Place>(list.rows[i + kAhead]));
    }
    const Row row = frames[i] = list.rows[i];
    if (row >= kLeftOut) continue;
    if (row >= rows_) FailStrayRow(rows_);
    const Place place = *places.At<Place>(row);
    frames[i] = place.at | -static_cast<Row>(place.tag != kInRam);
    absent += place.tag != kInRam;
  }
  return absent;
}

void RowCache::Read(const std::vector<Row>& rows, const SlotFiles::Consume& consume,
                    const Workers& workers) const {
  std::vector<SlotFiles::Slot> slots(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) slots[i] = PlaceOf(rows[i]).at;
  files_.Read(slots, consume, workers);
}

SlotFiles::ReadAhead RowCache::PlanFetch(RowList list) const {
  std::vector<SlotFiles::Slot> slots;
  int64_t new_rows = 0;
  for (int64_t i = 0; i < list.count; ++i) {
    if (i + kAhead < list.count && list.rows[i + kAhead] < rows_) {
      PrefetchLine(&PlaceOf(list.rows[i + kAhead]));
    }
    const Row row = list.rows[i];
    new_rows += row == kNoRow;
    if (row < rows_ && PlaceOf(row).tag >= kOnDisk) slots.push_back(PlaceOf(row).at);
  }
  std::sort(slots.begin(), slots.end());
  slots.erase(std::unique(slots.begin(), slots.end()), slots.end());
  return files_.PlanReadAhead(slots, kFetchesPlanned * (slots.size() + new_rows));
}

RowCache::Fetched RowCache::Fetch(const std::vector<RowList>& lists, bool use,
                                  const Workers& workers) {
  // Up front, or a forked process would be refused only once its RAM tier is full.
  files_.RequireOwner();
  Trim(workers);
  policy_.StartCall();
  Fetched fetched;
  for (const RowList& list : lists) {
    Row* const frames = fetched.frames.emplace_back(list.count).data();
    std::atomic<int64_t> absent{0};
    workers.ForRanges(list.count, kIdsPerTask, [&](int64_t begin, int64_t end) {
      absent += Locate({list.rows + begin, end - begin}, frames + begin);
    });
    fetched.misses += absent;
  }
  if (fetched.misses == 0 && !use) return fetched;

  // One spare entry, as each is written before it is known to be a miss.
  std::vector<Miss> misses(fetched.misses + 1);
  int64_t found = 0;
  for (size_t l = 0; l < lists.size(); ++l) {
    Row* const frames = fetched.frames[l].data();
    const auto [rows, count] = lists[l];
    std::vector<Row> present(count + 1 + kAhead);
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Row row = rows[i], frame = frames[i];
      misses[found] = {row, frames + i};
      present[kept] = frame;
      found += (frame == kNoRow) & (row != kNoRow);
      kept += frame < kLeftOut;
    }
    present[kept] = 0;
    for (int64_t i = 0; i < kept; ++i) {
      policy_.Prefetch(present[i + kAhead]);
      policy_.Pin(present[i], use);
    }
  }
  misses.pop_back();

  const std::vector<Row> absent = DistinctRows(misses);
  MakeRoom(absent.size(), workers);
  Load(absent, workers);
  for (const Miss& miss : misses) *miss.frame = PlaceOf(miss.row).at;
  for (const Miss& miss : misses) policy_.Pin(*miss.frame, use);
  return fetched;
}

std::vector<Row> RowCache::DistinctRows(const std::vector<Miss>& misses) {
  std::vector<Row> rows;
  rows.reserve(misses.size());
  for (size_t i = 0; i < misses.size(); ++i) {
    if (i + kAhead < misses.size()) PrefetchLine(&PlaceOf(misses[i + kAhead].row));
    Place& place = PlaceOf(misses[i].row);
    if (!(place.tag & kWanted)) rows.push_back(misses[i].row);
    place.tag |= kWanted;
  }
  for (const Row row : rows) PlaceOf(row).tag &= ~kWanted;

  const uint64_t piles = 1 + rows.size() / 8, scale = (piles << 32) / (1 + files_.slots());
  const auto pile = [&](Row row) { return PlaceOf(row).at * scale >> 32; };
  std::vector<uint32_t> starts(piles + 1);
  for (const Row row : rows) ++starts[pile(row) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Row> sorted(rows.size());
  for (const Row row : rows) sorted[starts[pile(row)]++] = row;
  return sorted;
}

void RowCache::MakeRoom(int64_t rows, const Workers& workers) {
  const int64_t wanted = rows - (capacity_ - frames_) - free_frames_.size();
  if (wanted <= 0) return;
  std::vector<Row> victims;
  victims.reserve(wanted);
  policy_.TakeVictims(wanted, rows, victims);
  try {
    WriteOut(victims, workers);
  } catch (...) {
    for (const Row frame : victims) policy_.Enter(frame, /*returning=*/false);
    throw;
  }
}

void RowCache::WriteOut(const std::vector<Row>& frames, const Workers& workers) {
  const auto pack = [&](int64_t i, float* record) {
    if (i + 4 < static_cast<int64_t>(frames.size())) memory_.Prefetch(frames[i + 4]);
    memory_.Pack(frames[i], record);
  };
  const std::vector<SlotFiles::Slot> slots = files_.Write(frames.size(), pack, workers);
  const uint16_t ghost = kGhost + Era();
  for (size_t i = 0; i < frames.size(); ++i) {
    if (i + 2 * kAhead < frames.size()) PrefetchLine(&RowIn(frames[i + 2 * kAhead]));
    if (i + kAhead < frames.size()) {
      PrefetchLine(&PlaceOf(RowIn(frames[i + kAhead])));
      policy_.Prefetch(frames[i + kAhead]);
    }
    PlaceOf(RowIn(frames[i])) = {slots[i], policy_.WasUsed(frames[i]) ? ghost : uint16_t{kOnDisk}};
    Free(frames[i]);
  }
  evictions_ += frames.size();
}

void RowCache::Load(const std::vector<Row>& rows, const Workers& workers) {
  // Frames are chosen and filled first, and taken only once nothing can fail.
  const int64_t reused = std::min(rows.size(), free_frames_.size());
  const int64_t frames_after = frames_ + rows.size() - reused;
  const auto frame_for = [&](int64_t i) -> Row {
    return i < reused ? free_frames_[free_frames_.size() - reused + i] : frames_ + i - reused;
  };
  memory_.Reserve(frames_after);
  row_in_.Reserve(frames_after);
  policy_.Reserve(frames_after);
  if (static_cast<int64_t>(free_frames_.capacity()) < std::min(capacity_, frames_after)) {
    free_frames_.reserve(std::min(capacity_, 2 * frames_after));
  }

  std::vector<SlotFiles::Slot> slots;
  std::vector<Row> targets;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kAhead < rows.size()) PrefetchLine(&PlaceOf(rows[i + kAhead]));
    if (PlaceOf(rows[i]).tag == kNowhere) continue;
    slots.push_back(PlaceOf(rows[i]).at);
    targets.push_back(frame_for(i));
  }
  const auto unpack = [&](int64_t i, const float* record) {
    if (i + 4 < static_cast<int64_t>(targets.size())) memory_.Prefetch(targets[i + 4]);
    memory_.Unpack(record, targets[i]);
  };
  files_.Read(slots, unpack, workers);

  for (const SlotFiles::Slot slot : slots) files_.Free(slot);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kAhead < rows.size()) {
      PrefetchLine(&PlaceOf(rows[i + kAhead]));
      PrefetchLine(&RowIn(frame_for(i + kAhead)));
      policy_.Prefetch(frame_for(i + kAhead));
    }
    const Row frame = frame_for(i);
    const Place old = std::exchange(PlaceOf(rows[i]), Place{frame, kInRam});
    RowIn(frame) = rows[i];
    if (frame < capacity_) policy_.Enter(frame, LeftRecently(old));
  }
  free_frames_.resize(free_frames_.size() - reused);
  frames_ = frames_after;
}

void RowCache::Trim(const Workers& workers) {
  if (frames_ <= capacity_) return;
  std::vector<Row> borrowed;
  for (int64_t frame = capacity_; frame < frames_; ++frame) {
    if (RowIn(frame) != kNoRow) borrowed.push_back(frame);
  }
  WriteOut(borrowed, workers);
  memory_.Release(capacity_, frames_);
  frames_ = capacity_;
}

}  // namespace mxrec
