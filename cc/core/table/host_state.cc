// HostTable: saving and restoring its whole state, at once or in pieces.
#include <algorithm>

#include "cc/core/base/error.h"
#include "cc/core/kernels/kernels.h"
#include "cc/core/table/evictor.h"
#include "cc/core/table/host_table.h"
#include "cc/core/table/new_rows.h"

namespace mxrec {
namespace {

// Bounds the scratch space of a merge, and the frames that it borrows.
constexpr int64_t kMergedBytes = 16 << 20;

}  // namespace

// A position counts through the pending keys' segments, and then on through the row numbers.
void HostTable::ExportRows(const ExportRange& range, const AllocateExport& allocate,
                           const Workers& workers, Exported& exported) const {
  const int64_t first_row = PendingKeys::kSegments, end = first_row + store_->end();
  const int64_t row_bytes = (2 + scored()) * sizeof(int64_t) + store_->memory().record_bytes();
  std::vector<Row> rows;
  const auto has_room = [&] {
    const int64_t bytes = rows.size() * row_bytes + exported.pending.size() * kEntryBytes;
    return bytes + exported.strings.stored_bytes() < std::max<int64_t>(range.max_bytes, 1);
  };
  int64_t at = std::clamp<int64_t>(range.start, range.rows_only ? first_row : 0, end);
  for (; at < end && has_room(); ++at) {
    if (at < first_row) {
      pending_.AppendSegment(at, exported.pending);
    } else if (const Row row = at - first_row; store_->IsLive(row)) {
      rows.push_back(row);
      if (range.strings) exported.strings.Add(store_->Key(row), store_->strings()[row]);
    }
  }
  exported.next = at < end ? at : 0;
  if (range.by_key) {
    std::vector<std::pair<int64_t, Row>> keyed(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) keyed[i] = {store_->Key(rows[i]), rows[i]};
    std::sort(keyed.begin(), keyed.end());
    exported.strings = {};
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i] = keyed[i].second;
      if (range.strings) exported.strings.Add(keyed[i].first, store_->strings()[rows[i]]);
    }
  }
  WriteRows(rows, allocate, workers);
}

void HostTable::Sample(int64_t count, const AllocateExport& allocate,
                       const Workers& workers) const {
  const auto lock = ReadLock();
  const int64_t size = store_->size(), wanted = std::clamp<int64_t>(count, 0, size);
  std::vector<Row> rows;
  // Each live row earns wanted / size of a place.
  for (int64_t row = 0, earned = size / 2; row < store_->end(); ++row) {
    if (!store_->IsLive(row) || (earned += wanted) < size) continue;
    earned -= size;
    rows.push_back(row);
  }
  WriteRows(rows, allocate, workers);
}

void HostTable::WriteRows(const std::vector<Row>& rows, const AllocateExport& allocate,
                          const Workers& workers) const {
  const ExportArrays out = allocate(rows.size(), store_->timed());
  const auto write = [&](int64_t i, RowView<const float> row) {
    out.keys[i] = store_->Key(rows[i]);
    WriteContents(row, out, i);
    if (out.times != nullptr) out.times[i] = store_->Time(rows[i]);
    if (out.scores != nullptr) out.scores[i] = store_->Score(rows[i]);
  };
  store_->Visit(rows, write, workers);
}

void HostTable::WriteContents(RowView<const float> row, const ExportArrays& out, int64_t i) const {
  out.half_width_values != nullptr
      ? bare_layout_.CopyValues(row.floats, out.half_width_values + i * dim())
      : bare_layout_.ReadValues(row.floats, out.values + i * dim());
  if (out.state != nullptr) layout_.ReadState(row, out.state + i * state_width());
}

void HostTable::MergeRows(const SavedPiece& piece, const Workers& workers) {
  samplers_.clear();
  for (const int64_t key : piece.removed) Forget(key);
  for (const PendingKeys::Entry& entry : piece.pending) {
    if (entry.count == 0 || (Forget(entry.key) && !piece.delta)) {
      FailDamaged("the count of key ", int64_t{entry.key}, " cannot be right.");
    }
  }
  // Counts and times are kept even without a threshold, which a FeatureSpec may bring later.
  pending_.Reserve(piece.pending);
  for (const PendingKeys::Entry& entry : piece.pending) pending_.Put(entry);
  if (piece.rows.times != nullptr) MakeRoomForTimes();
  int64_t step = 1 + kMergedBytes / (64 + store_->memory().record_bytes());
  if (evicts()) step = std::min(step, options_.capacity);
  for (int64_t begin = 0; begin < piece.count; begin += step) {
    MergeRange(piece, begin, std::min(piece.count, begin + step), workers);
  }
  piece.strings.ForEach([&](int64_t key, std::string_view text) {
    const Row row = options_.keeps_strings ? store_->index().Find(key) : kNoRow;
    if (row != kNoRow && !store_->strings().Has(row)) store_->strings().Put(row, text);
  });
}

void HostTable::MergeRange(const SavedPiece& piece, int64_t begin, int64_t end,
                           const Workers& workers) {
  const ImportArrays& saved = piece.rows;
  if (saved.state != nullptr && !rows_only_) {
    in_safe_range_ &= ActiveKernels().all_within(saved.state + begin * state_width(),
                                                 (end - begin) * state_width(), SafeRange::kState);
  }
  const bool has_scores =
      scored() && saved.scores && piece.counters.usage.policy == options_.scoring();
  for (int64_t i = begin; has_scores && i < end; ++i) {
    if (saved.scores[i] >= 0 && saved.scores[i] != kUnscored) continue;
    FailDamaged("the score of key ", saved.keys[i], " is ", saved.scores[i], ".");
  }
  // Values of the table's own type are copied, and any others go by way of floats.
  const bool verbatim =
      saved.half_width_values != nullptr && piece.half_width_type == options_.row_type;
  std::vector<float> wide(saved.half_width_values != nullptr && !verbatim ? (end - begin) * dim()
                                                                          : 0);
  if (!wide.empty()) {
    ActiveKernels().widen(piece.half_width_type, saved.half_width_values + begin * dim(),
                          wide.size(), wide.data());
  }
  const float* const values =
      saved.half_width_values != nullptr ? wide.data() : saved.values + begin * dim();
  if (!verbatim) CheckRange(values, end - begin);

  std::vector<Row> rows(end - begin, kNoRow);
  NewRows new_rows(*this);
  new_rows.Want(saved.keys + begin, rows.size(), rows.data(), workers);
  new_rows.Create(workers);
  // Where every key is new, the rows were created in the order of the keys.
  const RowList created = new_rows.created();
  const auto old = std::mismatch(created.rows, created.rows + created.count, rows.begin()).second;
  if (!piece.delta && old != rows.end()) FailDamaged("key ", store_->Key(*old), " appears twice.");

  const PinnedRows pinned(*store_, {{rows.data(), end - begin}}, /*use=*/false, workers);
  new_rows.Commit(0);
  // A delta may name a key twice, so only distinct rows are shared among threads.
  const int64_t grain = piece.delta ? rows.size() : 16 * RowsPerTask(dim());
  workers.ForRanges(rows.size(), grain, [&](int64_t first, int64_t last) {
    for (int64_t at = first, i = begin + first; at < last; ++at, ++i) {
      const RowView<float> row = store_->memory().InFrame(pinned.frames(0)[at]);
      verbatim ? bare_layout_.CopyValues(saved.half_width_values + i * dim(), row.floats)
               : bare_layout_.WriteValues(values + at * dim(), row.floats);
      stored().WriteState(saved.state ? saved.state + i * state_width() : layout_.initial_state(),
                          row);
      if (has_scores) store_->Score(rows[at]) = saved.scores[i];
      if (!store_->timed()) continue;
      store_->Time(rows[at]) = saved.times ? saved.times[i] : piece.counters.clock.now;
    }
  });
  if (scored()) queue_.Offer(*store_, ListOf(rows));
  Evictor evictor(*this);
  evictor.ChooseExcess(workers);
  left_out_ += evictor.Commit({});
}

bool HostTable::SwapRows(Table& staged) {
  HostTable* const other = dynamic_cast<HostTable*>(&staged);
  if (other == nullptr || options_.ssd_folders.empty() != other->options_.ssd_folders.empty()) {
    return false;
  }
  store_.swap(other->store_);
  std::swap(pending_, other->pending_);
  std::swap(in_safe_range_, other->in_safe_range_);
  DropCaches();
  other->DropCaches();
  return true;
}

}  // namespace mxrec
