// Table: all that does not depend on where the rows lie.
#include "cc/core/table/table.h"

#include <algorithm>
#include <cmath>

#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

TableOptions Checked(TableOptions options) {
  if (options.dim < 1 || options.dim > kMaxTableDim) {
    FailInvalid("Table '", options.name, "' has dim ", options.dim, ". Use 1 to ", kMaxTableDim,
                ".");
  }
  if (options.count_weight == 0 || options.eviction_threshold.value_or(0) < 0 ||
      (!options.ssd_folders.empty() && options.ram_rows < 1)) {
    FailInvalid("Table '", options.name, "' needs a positive faae_coefficient, an ",
                "eviction_threshold of at least 0, and rows in RAM beside any on disk.");
  }
  if (options.halving_period < 1) FailInvalid("Table '", options.name, "' needs a halving_period.");
  options.capacity = std::min(options.capacity, kMaxRows);
  options.ram_rows = std::min(options.ram_rows, kMaxRows);
  return options;
}

// Puts things that each name a `table` in the order in which their locks are taken.
template <class Work>
void SortForLocking(std::vector<Work>& all) {
  std::sort(all.begin(), all.end(),
            [](const Work& a, const Work& b) { return std::less()(a.table, b.table); });
  for (size_t i = 1; i < all.size(); ++i) {
    if (all[i].table == all[i - 1].table) FailInvalid("A call names one table twice.");
  }
}

auto Policy(TableOptions& options) {
  return std::tie(options.access_threshold, options.count_weight, options.eviction_threshold);
}

}  // namespace

Table::Table(TableOptions options)
    : options_(Checked(std::move(options))),
      bare_layout_(dim(), Sgd(Hyperparameters({})), options_.row_type),
      padding_(options_.padding_idx, options_.padding_keys, options_.masks_zero),
      layout_(dim(), options_.optimizer, options_.row_type),
      rows_only_(options_.rows_only) {
  counters_.seed = options_.seed;
  counters_.usage.policy = options_.scoring();
  ActiveKernels();  // A bad MXREC_ISA fails here, not in the middle of an update.
}

std::shared_lock<std::shared_mutex> Table::ReadLock() const {
  const std::lock_guard turn(turnstile_);
  return std::shared_lock(mutex_);
}

std::unique_lock<std::shared_mutex> Table::LockBesideSnapshot() const {
  const std::lock_guard turn(turnstile_);
  return std::unique_lock(mutex_);
}

std::unique_lock<std::shared_mutex> Table::WriteLock() {
  gate_.AwaitEnd();
  auto lock = LockBesideSnapshot();
  SpoilSnapshot();
  return lock;
}

TableStats Table::stats() const {
  const auto lock = ReadLock();
  TableStats stats{};
  CountRows(stats);
  stats.left_out = left_out_;
  stats.counters = counters_;
  stats.version = version_;
  stats.delta_base = changes_.base();
  return stats;
}

void Table::CheckSendCount(int64_t needed, int64_t send_count) const {
  if (send_count <= 0 || needed <= send_count) return;
  FailInvalid("Table '", name(), "' has send_count=", send_count, ", but this lookup sends ",
              needed, " distinct keys to one rank. Raise send_count to at least ", needed,
              ", or use mxrec.init(use_dynamic=True).");
}

void Table::AwaitSnapshot(const std::vector<KeyGradient>& step) const {
  const auto is_timed = [](const KeyGradient& lookup) { return lookup.latest != kNoTimestamp; };
  // The first timestamps change the time of every row.
  bool resets_times = std::any_of(step.begin(), step.end(), is_timed);
  if (resets_times) {
    const auto lock = ReadLock();
    resets_times = !counters_.clock.follows_timestamps;
  }
  resets_times ? gate_.AwaitEnd() : gate_.AwaitRoom();
}

void Table::ApplyAll(std::vector<Update> updates, const Workers& workers,
                     const BeforeCommit& before_commit) {
  SortForLocking(updates);
  for (const Update& update : updates) update.table->AwaitSnapshot(*update.gradients);
  std::vector<std::unique_ptr<Transaction>> steps;
  for (const Update& update : updates) steps.push_back(update.table->BeginStep(update));
  const auto ids = [&](int64_t i) { return CountIds(*updates[i].gradients); };
  workers.Share(steps.size(), ids, [&](int64_t i, const Workers& own) { steps[i]->Prepare(own); });
  if (before_commit) before_commit();
  workers.Share(steps.size(), ids, [&](int64_t i, const Workers& own) { steps[i]->Commit(own); });
}

void Table::CheckStep(float learning_rate) const {
  RequireState("train");
  if (std::isfinite(learning_rate)) return;
  FailInvalid("The learning rate of table '", name(), "' is ", learning_rate,
              ". Give its optimizer a finite one.");
}

Optimizer Table::NextRule(float learning_rate) const {
  Optimizer optimizer = options_.optimizer;
  std::visit([&](auto& rule) { rule.Prepare(learning_rate, counters_.step + 1); }, optimizer);
  return optimizer;
}

void Table::SetClock(int64_t now) {
  const auto lock = WriteLock();
  if (!counters_.clock.CanRead(now)) {
    FailInvalid("Table '", name(), "' has had no timestamps, so its clock counts steps and cannot ",
                "read ", now, ". Give set_clock a number from 0 to ", kMostSteps, ".");
  }
  counters_.clock.now = now;
  ++version_;
  LimitTimes();
}

Exported Table::Export(const ExportRange& range, const AllocateExport& allocate,
                       const Workers& workers) const {
  const auto lock = ReadLock();
  if (range.version != 0 && range.version != version_) FailChanged();
  if (!range.rows_only) RequireState("be saved or copied");
  Exported exported{{}, {}, counters_};
  exported.rule = NameOf(options_.optimizer);
  ExportRows(range, allocate, workers, exported);
  return exported;
}

void Table::Merge(const SavedPiece& piece, const Workers& workers) {
  const TableCounters& saved = piece.counters;
  if (!IsCount(saved.step)) FailDamaged("its step count is ", saved.step, ".");
  const int64_t ticks = saved.clock.follows_timestamps ? 0 : saved.clock.now;
  for (const int64_t count : {saved.inserted, saved.evicted, ticks, saved.decay.batch_ids}) {
    if (!IsCount(count)) FailDamaged("one of its counts is ", count, ".");
  }
  if (!(std::abs(saved.decay.initial_scale) <= 1)) {
    FailDamaged("the scale of its initial values is ", saved.decay.initial_scale, ".");
  }
  if (!saved.usage.IsSound()) FailDamaged("the clock of its scores cannot be right.");
  if (!piece.strings.IsSound()) FailDamaged("its strings do not have their lengths.");
  if (std::any_of(piece.rows.keys, piece.rows.keys + piece.count,
                  [this](int64_t key) { return padding_.IsPaddingIdx(key); })) {
    FailInvalid("The saved table has a row for key ", *options_.padding_idx, ", which is the ",
                "padding_idx of table '", name(), "'. Load it into a layer with the padding_idx ",
                "that it was saved with.");
  }
  const auto lock = WriteLock();
  changes_.Restart(0);
  ++version_;
  if (piece.rule && piece.rule->index() != options_.optimizer.index() && !rows_only_) {
    Rebuild(*piece.rule, /*keeps_state=*/false, workers);
  }
  MergeRows(piece, workers);
  const bool same_policy = saved.usage.policy == options_.scoring();
  const UsageClock usage = same_policy ? saved.usage : counters_.usage;
  counters_ = saved;
  counters_.usage = usage;
  altered_ |= !same_policy || (piece.count > 0 && piece.half_width_type != options_.row_type);
}

bool Table::IsLike(const Table& other) const {
  const auto kind = [](const TableOptions& options) {
    const size_t rule = options.follows ? std::variant_npos : options.optimizer.index();
    return std::tuple(options.dim, rule, options.row_type, options.when_full, options.scoring());
  };
  return kind(options_) == kind(other.options_);
}

void Table::Adopt(Table& staged, int64_t checkpoint) {
  if (&staged == this || !IsLike(staged)) FailMisfit(staged);
  const auto own_lock = WriteLock(), staged_lock = staged.WriteLock();
  Exchange(staged, checkpoint);
  NoteLoad();
}

void Table::Exchange(Table& staged, int64_t checkpoint) {
  if (!SwapRows(staged)) FailMisfit(staged);
  if (options_.follows) {
    std::swap(options_.optimizer, staged.options_.optimizer);
    std::swap(layout_, staged.layout_);
  }
  if (auto ours = Policy(options_), theirs = Policy(staged.options_); ours != theirs) {
    ours.swap(theirs);
  }
  std::swap(rows_only_, staged.rows_only_);
  std::swap(counters_, staged.counters_);
  std::swap(left_out_, staged.left_out_);
  // A delta cannot follow a checkpoint that holds something else than the table does.
  if (staged.altered_ || left_out_ > 0) checkpoint = 0;
  for (Table* const table : {this, &staged}) {
    table->changes_.Restart(table == this ? checkpoint : 0);
    ++table->index_version_;
  }
  version_ = staged.version_ = std::max(version_, staged.version_) + 1;
}

void Table::CheckRoomFor(const SavedPiece& whole) const {
  if (whole.count <= options_.capacity) return;
  if (!evicts()) FailFull(whole.count);
  if (whole.rows.scores != nullptr && whole.counters.usage.policy == options_.when_full) return;
  Fail(Error::Code::kResourceExhausted, "Table '", name(), "' has ", options_.capacity_argument,
       "=", options_.capacity, ", and was given ", whole.count,
       " rows without the scores that would tell which to keep. Raise that size.");
}

void Table::Import(const SavedPiece& whole, const Workers& workers) {
  CheckRoomFor(whole);
  std::unique_ptr<Table> staged;
  {
    const auto lock = ReadLock();
    staged = EmptyWith(whole.rule.value_or(options_.optimizer));
  }
  staged->Merge(whole, workers);
  Adopt(*staged, 0);
}

void Table::OverlayAll(std::vector<Changes> changes, const Workers& workers) {
  SortForLocking(changes);
  for (const Changes& each : changes) each.table->gate_.AwaitEnd();
  std::vector<std::unique_ptr<Transaction>> overlays;
  for (Changes& each : changes) overlays.push_back(each.table->BeginOverlay(each));
  for (const auto& overlay : overlays) overlay->Prepare(workers);
  for (const auto& overlay : overlays) overlay->Commit(workers);
}

void Table::CheckOverlay(const Changes& changes) const {
  if (version_ != changes.version) {
    Fail(Error::Code::kFailedPrecondition, "Table '", name(), "' changed while deltas ",
         "were being read for it. Nothing was restored, so restore it again.");
  }
  const Table& staged = *changes.staged;
  const bool same_rule = options_.optimizer.index() == staged.options_.optimizer.index();
  if (&staged == this || !IsLike(staged) || !same_rule || rows_only_ != staged.rows_only_) {
    FailMisfit(staged);
  }
}

void Table::CommitOverlay(const Changes& changes, const FunctionRef<void()>& change_rows) {
  Table& staged = *changes.staged;
  const bool follows = changes_.base() != 0 && !staged.altered_;
  changes_.Restart(0);
  change_rows();
  counters_ = staged.counters_;
  NoteLoad();
  changes_.Restart(follows ? changes.checkpoint : 0);
  staged.version_ = version_;
}

void Table::FailFull(int64_t needed) const {
  if (options_.capacity_argument.empty() || options_.capacity == kMaxRows) {
    Fail(Error::Code::kResourceExhausted, "Table '", name(), "' would need ", needed,
         " rows, but one rank holds at most ", options_.capacity, ". Split it, or remove keys.");
  }
  Fail(Error::Code::kResourceExhausted, "Table '", name(),
       "' is full: ", options_.capacity_argument, "=", options_.capacity, ", and this call needs ",
       needed,
       " rows. Raise that size, leave it out for a growing table, or remove keys. "
       "With when_full='lru' or 'lfu', it makes room by itself.");
}

void Table::FailChanged() const {
  Fail(Error::Code::kFailedPrecondition, "Table '", name(), "' changed while it was being ",
       "saved. Save between training steps, not from another thread.");
}

void Table::FailUnscored(const char* call) const {
  FailInvalid("Table '", name(), "' keeps no scores, which ", call, " needs. Create it with ",
              "count_keys=True, or with when_full='lru' or 'lfu'.");
}

void Table::FailMisfit(const Table& staged) const {
  FailInvalid("Table '", name(), "' cannot take the rows of table '", staged.name(), "'.");
}

void Table::RequireState(const char* to) const {
  if (!rows_only_) return;
  Fail(Error::Code::kFailedPrecondition, "Table '", name(), "' was restored with rows_only=True, ",
       "so it has no optimizer state and cannot ", to, ". Call restore_checkpoint without ",
       "rows_only first.");
}

}  // namespace mxrec
