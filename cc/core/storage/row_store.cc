#include "cc/core/storage/row_store.h"

#include <exception>
#include <numeric>

namespace mxrec {

RowStore::RowStore(int floats, int scalars, bool timed, bool scored, const DiskOptions& disk)
    : memory_(floats, scalars),
      cache_(disk.folders.empty() ? nullptr : std::make_unique<RowCache>(memory_, disk)),
      keys_(sizeof(int64_t)),
      times_(timed ? sizeof(int64_t) : 0),
      scores_(scored ? sizeof(int64_t) : 0) {}

int64_t RowStore::bytes() const {
  return index_->bytes() + end() / 8 +
         end() * (keys_.item_bytes() + times_.item_bytes() + scores_.item_bytes()) +
         strings_.bytes() + (turns_ ? turns_->bytes() : 0) +
         (cache_ ? cache_->bytes() : end() * memory_.record_bytes());
}

void RowStore::Insert(const int64_t* keys, int64_t count, Row* rows, const Workers& workers) {
  int64_t reused = 0;
  Row next_free = first_free_;
  for (; reused < count && next_free != kNoRow; next_free = Key(next_free))
    rows[reused++] = next_free;
  const size_t new_end = end() + count - reused;
  std::iota(rows + reused, rows + count, end());
  cache_ ? cache_->Reserve(new_end) : memory_.Reserve(new_end);
  for (SlabArray* const array : {&keys_, &times_, &scores_}) array->Reserve(new_end);
  if (new_end > live_.capacity()) live_.reserve(2 * new_end);
  index_->InsertMany(keys, rows, count, workers);

  first_free_ = next_free;
  live_.resize(new_end, true);
  for (int64_t i = 0; i < reused; ++i) live_[rows[i]] = true;
  workers.ForRanges(count, 4 * RowsPerTask(0), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) *keys_.At<int64_t>(rows[i]) = keys[i];
  });
  try {
    if (turns_) turns_->Add(rows, count);
  } catch (const std::bad_alloc&) {
    turns_.reset();
  }
}

std::vector<Row> RowStore::LiveRows(int64_t begin, int64_t end) const {
  std::vector<Row> rows;
  rows.reserve(end - begin);
  for (int64_t row = begin; row < end; ++row) {
    if (live_[row]) rows.push_back(row);
  }
  return rows;
}

std::vector<Row> RowStore::InTurn(int64_t period, int64_t turn) {
  if (period == 1) return LiveRows(0, end());
  if (!turns_) {
    constexpr int64_t kPiece = 1 << 16;
    RowsByTurn turns(keys_, size());
    for (int64_t begin = 0; begin < end(); begin += kPiece) {
      const std::vector<Row> rows = LiveRows(begin, std::min(begin + kPiece, end()));
      turns.Add(rows.data(), rows.size());
    }
    turns_.emplace(std::move(turns));
  }
  return turns_->InTurn(period, turn);
}

bool RowStore::Erase(int64_t key) {
  const Row row = index_->Erase(key);
  if (row == kNoRow) return false;
  if (cache_) cache_->Erase(row);
  strings_.Erase(row);
  if (turns_) turns_->Remove(row);
  live_[row] = false;
  *keys_.At<int64_t>(row) = std::exchange(first_free_, row);
  return true;
}

void RowStore::ForEachMove(const FunctionRef<void(Row from, Row to)>& move) const {
  for (int64_t from = size(), to = 0; from < end(); ++from) {
    if (!live_[from]) continue;
    while (live_[to]) ++to;
    move(from, to++);
  }
}

void RowStore::Compact(const FunctionRef<void(Row from, Row to)>& moved) {
  // Segments never join, so only a new index is smaller.
  auto index = std::make_unique<KeyIndex>();
  const auto enter = [&](Row from, Row to) {
    constexpr int64_t kAhead = 32;
    if (from + kAhead < end()) index->Prefetch(Key(from + kAhead));
    index->Insert(Key(from), to);
  };
  for (Row row = 0; row < size(); ++row) {
    if (live_[row]) enter(row, row);
  }
  ForEachMove(std::cref(enter));
  std::vector<bool> live(size(), true);

  ForEachMove([&](Row from, Row to) {
    cache_ ? cache_->Move(from, to) : memory_.Copy(from, to);
    for (SlabArray* const array : {&keys_, &times_, &scores_}) array->Copy(from, to);
    strings_.Move(from, to);
    moved(from, to);
  });
  cache_ ? cache_->Truncate(size()) : memory_.Release(size(), end());
  for (SlabArray* const array : {&keys_, &times_, &scores_}) array->Release(size(), end());
  strings_.Truncate(size());
  index_ = std::move(index);
  live_ = std::move(live);
  turns_.reset();
  first_free_ = kNoRow;
}

void RowStore::Visit(const std::vector<Row>& rows, const Visitor& visit,
                     const Workers& workers) const {
  constexpr int64_t kAhead = 8;
  const int64_t grain = RowsPerTask(memory_.float_count());
  workers.ForRanges(rows.size(), grain, [&](int64_t begin, int64_t end) {
    std::vector<Row> frames(&rows[begin], &rows[begin] + (end - begin)), on_disk;
    std::vector<int64_t> places;
    if (cache_) cache_->Locate({&rows[begin], end - begin}, frames.data());
    for (int64_t i = begin; i < end; ++i) {
      if (i + kAhead < end && frames[i + kAhead - begin] != kNoRow) {
        memory_.Prefetch(frames[i + kAhead - begin]);
      }
      if (const Row frame = frames[i - begin]; frame != kNoRow) {
        visit(i, {memory_.Floats(frame), memory_.Scalars(frame)});
      } else {
        on_disk.push_back(rows[i]);
        places.push_back(i);
      }
    }
    const auto show = [&](int64_t i, const float* record) {
      visit(places[i], memory_.InRecord(record));
    };
    if (cache_) cache_->Read(on_disk, show, {});
  });
}

PinnedRows::PinnedRows(const RowStore& store, std::vector<RowList> lists, bool use,
                       const Workers& workers)
    : cache_(store.cache()), lists_(std::move(lists)), workers_(workers) {
  if (cache_ != nullptr) fetched_ = cache_->Fetch(lists_, use, workers);
}

PinnedRows::~PinnedRows() {
  try {
    if (cache_ != nullptr) cache_->Trim(workers_);
  } catch (const std::exception&) {
    // The call itself is done, and the rows are safe in RAM. The next fetch tries again, and
    // reports the fault before it changes anything.
  }
}

}  // namespace mxrec
