#include "cc/core/table/snapshot.h"

#include <algorithm>

namespace mxrec {
namespace {

using Entry = PendingKeys::Entry;

// Copies are made and read in lots of about this size.
constexpr int64_t kLotBytes = 1 << 20;

}  // namespace

HostTable::Snapshot::Snapshot(HostTable& table, const SnapshotRequest& request)
    : table_(table),
      request_(request),
      counters_(table.counters_),
      rule_(NameOf(table.options_.optimizer)) {
  const RowStore& store = *table.store_;
  unread_.Reserve(store.end());
  if (request.delta) {
    const RowSet& changed = table.changes_.rows();
    for (Row row = changed.Next(0); row < store.end(); row = changed.Next(row + 1)) {
      if (store.IsLive(row)) unread_.Add(row);
    }
    table.changes_.DropRepeatedKeys();
    for (const int64_t key : table.changes_.keys()) {
      if (const Entry* const entry = table.pending_.Find(key)) {
        changed_keys_.push_back(*entry);
      } else if (store.index().Find(key) == kNoRow) {
        changed_keys_.push_back({key, 0, 0});
      }
    }
  } else {
    for (int64_t row = 0; row < store.end(); ++row) {
      if (store.IsLive(row)) unread_.Add(row);
    }
    next_segment_ = 0;
    table.pending_.Watch(this);
  }
  NoteBacklog();
}

int64_t HostTable::Snapshot::RowBytes() const {
  return 3 * sizeof(int64_t) + table_.store_->memory().record_bytes();
}

void HostTable::Snapshot::NoteBacklog() {
  const bool is_full = backlog() > request_.most_backlog;
  if (request_.holds_changes_back) {
    table_.gate_.Set(is_full ? SnapshotGate::kFull : SnapshotGate::kHasRoom);
  } else if (is_full) {
    Spoil();
  }
}

void HostTable::Snapshot::Close() {
  if (!std::exchange(is_open_, false)) return;
  table_.pending_.Watch(nullptr);
  unread_ = {};
  copies_.clear();
  changed_keys_.clear();
  replaced_ = {};
  row_backlog_ = count_backlog_ = 0;
  table_.gate_.Set(SnapshotGate::kOpen);
}

void HostTable::Snapshot::Break(std::exception_ptr error) {
  if (is_open_) error_ = error;
  Close();
}

void HostTable::Snapshot::Spoil() try { table_.FailChanged(); } catch (...) {
  Break(std::current_exception());
}

bool HostTable::Snapshot::HasRoomFor(RowList list) const {
  const auto is_unread = [this](Row row) { return unread_.Has(row); };
  const int64_t count = std::count_if(list.rows, list.rows + list.count, is_unread);
  return count * RowBytes() <= request_.most_backlog;
}

void HostTable::Snapshot::Preserve(RowList list, const Workers& workers) try {
  std::vector<Row> rows;
  for (int64_t i = 0; i < list.count; ++i) {
    if (unread_.Remove(list.rows[i])) rows.push_back(list.rows[i]);
  }
  if (rows.empty()) return;
  const int64_t lot = 1 + kLotBytes / RowBytes(), first = copies_.size();
  copies_.resize(first + (rows.size() + lot - 1) / lot);
  workers.ForRanges(rows.size(), lot, [&](int64_t begin, int64_t end) {
    copies_[first + begin / lot] = Copy({rows.begin() + begin, rows.begin() + end});
  });
  for (size_t i = first; i < copies_.size(); ++i) row_backlog_ += copies_[i].bytes;
  NoteBacklog();
} catch (...) {
  Break(std::current_exception());
}

HostTable::Snapshot::Copies HostTable::Snapshot::Copy(const std::vector<Row>& rows) const {
  const RowStore& store = *table_.store_;
  const RowMemory& memory = store.memory();
  const int64_t floats = memory.record_bytes() / sizeof(float);
  Copies copies;
  for (const Row row : rows) {
    copies.keys.push_back(store.Key(row));
    if (store.timed()) copies.times.push_back(store.Time(row));
    if (store.scored()) copies.scores.push_back(store.Score(row));
    if (table_.options_.keeps_strings) copies.strings.Add(store.Key(row), store.strings()[row]);
  }
  copies.records = Uninitialized<float>(rows.size() * floats);
  const auto pack = [&](int64_t i, RowView<const float> row) {
    memory.Pack(row, &copies.records[i * floats]);
  };
  store.Visit(rows, pack, {});
  copies.bytes = sizeof(Copies) + rows.size() * RowBytes() + copies.strings.stored_bytes();
  return copies;
}

void HostTable::Snapshot::BeforeChange(int segment, const Entry& before) try {
  if (segment < next_segment_) return;
  replaced_[segment].push_back(before);
  count_backlog_ += sizeof(Entry);
  NoteBacklog();
} catch (...) {
  Break(std::current_exception());
}

void HostTable::Snapshot::MoveRow(Row from, Row to) {
  if (unread_.Has(from)) next_row_ = std::min(next_row_, to);
  unread_.Move(from, to);
}

Exported HostTable::Snapshot::Read(int64_t max_bytes, const AllocateExport& allocate,
                                   const Workers& workers) {
  if (error_) std::rethrow_exception(error_);
  if (!is_open_) table_.FailChanged();
  try {
    Exported piece{{}, {}, counters_};
    piece.rule = rule_;
    int64_t room = std::max<int64_t>(max_bytes, 1);
    // Removals come first, so that a restore makes room before it adds rows.
    room -= ReadChangedKeys(room, piece);
    if (row_backlog_ <= count_backlog_) room -= ReadCounts(room, piece);
    copies_.empty() ? ReadRows(room, allocate, workers, piece) : ReadCopies(room, allocate, piece);
    next_row_ = unread_.Next(next_row_);
    piece.next = next_row_ != kNoRow || !copies_.empty() || !changed_keys_.empty() ||
                 next_segment_ < PendingKeys::kSegments;
    piece.next ? NoteBacklog() : Close();
    return piece;
  } catch (...) {
    Break(std::current_exception());
    throw;
  }
}

int64_t HostTable::Snapshot::ReadChangedKeys(int64_t room, Exported& piece) {
  int64_t bytes = 0;
  for (; bytes < room && !changed_keys_.empty(); changed_keys_.pop_front(), bytes += kEntryBytes) {
    const Entry entry = changed_keys_.front();
    entry.count == 0 ? piece.removed.push_back(int64_t{entry.key}) : piece.pending.push_back(entry);
  }
  return bytes;
}

int64_t HostTable::Snapshot::ReadCounts(int64_t room, Exported& piece) {
  const auto by_key = [](const Entry& a, const Entry& b) { return a.key < b.key; };
  const auto same_key = [](const Entry& a, const Entry& b) { return a.key == b.key; };
  int64_t bytes = 0;
  for (; bytes < room && next_segment_ < PendingKeys::kSegments; ++next_segment_) {
    std::vector<Entry> entries = std::move(replaced_[next_segment_]);
    const bool has_changed = !entries.empty();
    count_backlog_ -= entries.size() * sizeof(Entry);
    table_.pending_.AppendSegment(next_segment_, entries);
    if (has_changed) {
      // Of a key's entries, the first is the one that it had then.
      std::stable_sort(entries.begin(), entries.end(), by_key);
      entries.erase(std::unique(entries.begin(), entries.end(), same_key), entries.end());
    }
    std::copy_if(entries.begin(), entries.end(), std::back_inserter(piece.pending),
                 [](const Entry& entry) { return entry.count != 0; });
    bytes += entries.size() * kEntryBytes;
  }
  return bytes;
}

void HostTable::Snapshot::ReadCopies(int64_t room, const AllocateExport& allocate,
                                     Exported& piece) {
  int64_t lots = 0, count = 0;
  for (; room > 0 && lots < static_cast<int64_t>(copies_.size()); ++lots) {
    room -= copies_[lots].bytes;
    count += copies_[lots].keys.size();
  }
  const RowMemory& memory = table_.store_->memory();
  const int64_t floats = memory.record_bytes() / sizeof(float);
  const ExportArrays out = allocate(count, table_.store_->timed());
  for (int64_t at = 0; lots-- > 0; copies_.pop_front()) {
    const Copies& copies = copies_.front();
    for (size_t i = 0; i < copies.keys.size(); ++i, ++at) {
      out.keys[at] = copies.keys[i];
      table_.WriteContents(memory.InRecord(&copies.records[i * floats]), out, at);
      if (out.times != nullptr) out.times[at] = copies.times[i];
      if (out.scores != nullptr) out.scores[at] = copies.scores[i];
    }
    copies.strings.ForEach(
        [&](int64_t key, std::string_view text) { piece.strings.Add(key, text); });
    row_backlog_ -= copies.bytes;
  }
}

void HostTable::Snapshot::ReadRows(int64_t room, const AllocateExport& allocate,
                                   const Workers& workers, Exported& piece) {
  const RowStore& store = *table_.store_;
  const int64_t row_bytes = RowBytes();
  std::vector<Row> rows;
  for (; room > piece.strings.stored_bytes(); room -= row_bytes) {
    const Row row = next_row_ = unread_.Next(next_row_);
    if (!unread_.Remove(row)) break;
    rows.push_back(row);
    if (table_.options_.keeps_strings) piece.strings.Add(store.Key(row), store.strings()[row]);
  }
  table_.WriteRows(rows, allocate, workers);
}

// HostTable's side of it.

void HostTable::BeginSnapshot(const SnapshotRequest& request) {
  const auto lock = WriteLock();
  RequireState("be saved or copied");
  if (request.delta && changes_.base() == 0) FailChanged();
  snapshot_ = std::make_unique<Snapshot>(*this, request);
  changes_.BeginSave(request.checkpoint);
}

Exported HostTable::ReadSnapshot(int64_t checkpoint, int64_t max_bytes,
                                 const AllocateExport& allocate, const Workers& workers) {
  const auto lock = ReadLock();
  const std::lock_guard reading(snapshot_mutex_);
  if (!snapshot_ || snapshot_->checkpoint() != checkpoint) FailChanged();
  return snapshot_->Read(max_bytes, allocate, workers);
}

int64_t HostTable::SnapshotBacklog() const {
  const auto lock = ReadLock();
  const std::lock_guard reading(snapshot_mutex_);
  return snapshot_ ? snapshot_->backlog() : 0;
}

void HostTable::EndSnapshot(int64_t checkpoint, bool saved) {
  const auto lock = LockBesideSnapshot();
  if (snapshot_ && snapshot_->checkpoint() == checkpoint) snapshot_.reset();
  changes_.EndSave(checkpoint, saved);
}

void HostTable::SpoilSnapshot() {
  if (snapshot_ && snapshot_->is_open()) snapshot_->Spoil();
}

void HostTable::Preserve(RowList rows, const Workers& workers) {
  if (snapshot_) snapshot_->Preserve(rows, workers);
}

std::unique_lock<std::shared_mutex> HostTable::LockToEdit(
    const FunctionRef<std::vector<Row>()>& find_rows, const Workers& workers) {
  gate_.AwaitRoom();
  auto lock = LockBesideSnapshot();
  if (!snapshot_ || !snapshot_->is_open()) return lock;
  const std::vector<Row> rows = find_rows();
  if (snapshot_->HasRoomFor(ListOf(rows))) {
    snapshot_->Preserve(ListOf(rows), workers);
    return lock;
  }
  lock.unlock();
  return WriteLock();
}

}  // namespace mxrec
