// HostTable: the optimizer's step.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "cc/core/base/error.h"
#include "cc/core/base/prefetch.h"
#include "cc/core/pooling/pool_gradient.h"
#include "cc/core/pooling/row_sums.h"
#include "cc/core/table/absent_rows.h"
#include "cc/core/table/evictor.h"
#include "cc/core/table/host_table.h"
#include "cc/core/table/new_rows.h"
#include "cc/core/table/snapshot.h"

namespace mxrec {

class HostTable::Step final : public Transaction {
 public:
  Step(HostTable& table, const Update& update)
      : table_(table),
        lock_(table_.LockBesideSnapshot()),
        store_(*table_.store_),
        lookups_(*update.gradients),
        learning_rate_(update.learning_rate),
        weight_decay_(update.decays ? table_.options_.weight_decay : 0),
        outcome_(update.outcome),
        transform_(table_.options_.transform),
        absent_(table_, lookups_, double{weight_decay_} * learning_rate_) {
    transform_.scale = update.scale;
    if (update.clip_value != 0) transform_.clip_value = update.clip_value;
  }

  void Prepare(const Workers& workers) override {
    GroupByRow(workers);
    evictor_.ChooseExcess(workers);
  }

  // In place of Prepare and Commit.
  double SquaredNorm(const Workers& workers) {
    GroupByRow(workers);
    const UpdateJob like = JobFor(nullptr);
    SquareSum total;
    ForEachJob(like, workers, [&](const UpdateJob& job) { total.Add(job); });
    return total.value() + (absent_.wanted() ? absent_.SquaredNorm(like, workers) : 0);
  }

  void Commit(const Workers& workers) override {
    if (!UpdateRows(workers) && outcome_ != nullptr) *outcome_ = StepOutcome::kOverflowed;
    ++table_.counters_.step;
    AdvanceClock();
    evictor_.Advance(store_.scored() ? TrainedIds() : 0);
    new_rows_.Commit(kNoTimestamp);
    for (size_t i = 0; i < lookups_.size(); ++i) {
      evictor_.Use(lists_[i], lookups_[i].occurrences);
      table_.changes_.NoteRows(lists_[i].rows, lists_[i].count, store_.end());
      ForEachTime(i, [&](int64_t id, int64_t& time) {
        time = std::max(time, lookups_[i].TimeAt(id, clock_.now));
      });
    }
    evictor_.Commit(new_rows_.created());
  }

 private:
  void GroupByRow(const Workers& workers) {
    table_.CheckStep(learning_rate_);
    int64_t latest = kNoTimestamp;
    for (const KeyGradient& lookup : lookups_) {
      lists_.push_back({RowsOf(lookup, workers), lookup.ids()});
      table_.Preserve(lists_.back(), workers);
      latest = std::max(latest, lookup.latest);
    }
    CheckTimes(latest);
    clock_ = table_.counters_.clock.After(Credible(latest));
    new_rows_.Admit(clock_.now, workers);
    new_rows_.Create(workers);
    for (size_t i = 0; i < lookups_.size(); ++i)
      new_rows_.KeepStrings(lists_[i], lookups_[i].strings);
    if (absent_.wanted()) absent_.Choose(lists_, TrainedIds());
    table_.Preserve(absent_.rows(), workers);
    evictor_.Spare(lists_);
    lists_.push_back(new_rows_.created());
    lists_.push_back(absent_.rows());

    // The lookup has counted the use.
    pinned_.emplace(store_, lists_, /*use=*/false, workers);
    new_rows_.Initialize(pinned_->frames(lookups_.size()), /*with_values=*/true, workers);
    absent_.Place(pinned_->frames(lookups_.size() + 1));
    for (size_t i = 0; i < lookups_.size(); ++i) {
      gradients_.emplace_back(lookups_[i].gradient).rows = pinned_->frames(i);
    }
    // There are never more frames than rows.
    sums_.emplace(gradients_, table_.dim(), store_.end(), workers);
  }

  // On all ranks. Padding is left out, as it is from a saved accumulation.
  int64_t TrainedIds() const {
    int64_t ids = 0;
    for (size_t i = 0; i < lookups_.size(); ++i) {
      const auto [rows, count] = lists_[i];
      ids += lookups_[i].all_ids ? *lookups_[i].all_ids
                                 : count - std::count(rows, rows + count, kLeftOut);
    }
    return ids;
  }

  void CheckTimes(int64_t latest) const {
    const auto all_times = [this] {
      TimeScales times;
      for (const KeyGradient& lookup : lookups_) times.Add(lookup.AllTimes());
      return times;
    };
    if (!table_.eviction().Refuses(latest, all_times)) return;
    FailInvalid(
        "Table '", table_.name(), "' refused a step with the timestamp ", latest,
        ", which is over 100 times its clock or others of that step, so that evict() would ",
        "remove their keys. Give all timestamps in one unit. If the jump is meant, call ",
        "table.set_clock(", latest, ") first.");
  }

  int64_t Credible(int64_t latest) const {
    const std::optional<int64_t> threshold = table_.options_.eviction_threshold;
    const int64_t now = table_.counters_.clock.now;
    // Mostly, the latest time is too near the clock to be far ahead of anything.
    if (!threshold || latest < kLeastDate || latest - *threshold / 4 <= now) return latest;
    LatestTimes times(*threshold);
    for (const KeyGradient& lookup : lookups_) lookup.AddTimesTo(times);
    return times.Credible(latest, now);
  }

  // The lookup's own row numbers where they still hold. Keys without a row are noted as wanted.
  const Row* RowsOf(const KeyGradient& lookup, const Workers& workers) {
    const Row* const seen = lookup.gradient.rows;
    const int64_t ids = lookup.ids();
    const bool current = lookup.index_version == table_.index_version_;
    std::atomic<bool> complete{current};
    workers.ForRanges(current ? ids : 0, workers.Grain(ids, 8 * RowsPerTask(0)),
                      [&](int64_t begin, int64_t end) {
                        if (ActiveKernels().last_row(seen + begin, end - begin) == kNoRow)
                          complete = false;
                      });
    if (complete) return seen;

    Row* const rows = resolved_.emplace_back(Uninitialized<Row>(ids)).get();
    workers.ForRanges(ids, 4 * RowsPerTask(0), [&](int64_t begin, int64_t end) {
      std::copy(seen + begin, seen + end, rows + begin);
      for (int64_t i = begin; !current && i < end; ++i) {
        const bool left_out =
            seen[i] == kLeftOut || table_.padding_.TakesNoGradient(lookup.keys[i]);
        rows[i] = left_out ? kLeftOut : kNoRow;
      }
    });
    new_rows_.Want(lookup, rows, workers);
    return rows;
  }

  bool IsInSafeRange(const Optimizer& optimizer, const Workers& workers) const {
    const auto is_stable = [](const auto& rule) {
      return rule.IsStable() && std::abs(rule.rate) <= SafeRange::kRate;
    };
    if (!std::visit(is_stable, optimizer) || !SafeRange::IsFraction(weight_decay_) ||
        !SafeRange::IsFraction(weight_decay_ * learning_rate_)) {
      return false;
    }
    if (table_.bare_layout_.half_width() || transform_.penalizes() ||
        !SafeRange::IsFraction(transform_.scale))
      return false;
    const auto is_known = [](const KeyGradient& lookup) { return lookup.in_safe_range; };
    if (std::all_of(lookups_.begin(), lookups_.end(), is_known)) return true;
    // In the worst case, every id is the same key and all the terms add up in one row.
    const float most = SafeRange::kGradient / std::max<int64_t>(CountIds(lookups_), 1);
    const auto is_within = [&](const BagGradient<float>& g) {
      return TermsAreWithin(g, table_.dim(), most, workers);
    };
    return std::all_of(gradients_.begin(), gradients_.end(), is_within);
  }

  // Returns whether every row could be updated.
  bool UpdateRows(const Workers& workers) {
    const Optimizer optimizer = table_.NextRule(learning_rate_);
    table_.in_safe_range_ = table_.in_safe_range_ && IsInSafeRange(optimizer, workers);
    std::atomic<bool> all{true};
    const UpdateJob like = JobFor(&optimizer);
    ForEachJob(like, workers, [&](const UpdateJob& job) {
      if (!ActiveKernels().update(job)) all = false;
    });
    if (absent_.wanted() && !absent_.Commit(like, workers)) all = false;
    return all;
  }

  // A job of this step, with no rows yet.
  UpdateJob JobFor(const Optimizer* optimizer) const {
    const Constraint& constraint = table_.options_.constraint;
    const bool guarded = !table_.in_safe_range_ || constraint.any();
    const uint64_t rounding_seed = Mix64(Mix64(~table_.counters_.seed) + table_.counters_.step);
    FrameKeys keys{store_.keys()};
    if (store_.cache()) keys.rows = store_.cache()->rows_of_frames();
    const RowMemory& memory = store_.memory();
    return UpdateJob{{},
                     optimizer,
                     weight_decay_,
                     learning_rate_,
                     memory.floats(),
                     memory.scalars(),
                     guarded,
                     transform_,
                     constraint,
                     table_.options_.row_type,
                     keys,
                     rounding_seed};
  }

  // Divides the touched rows into jobs, and runs them on the workers.
  template <class Run>
  void ForEachJob(const UpdateJob& like, const Workers& workers, Run run) {
    workers.For(sums_->parts(), [&](int64_t part) {
      sums_->Sum(part, [&](const Terms& gradients) {
        UpdateJob job = like;
        job.gradients = gradients;
        run(job);
      });
    });
  }

  void AdvanceClock() {
    const TableClock before = std::exchange(table_.counters_.clock, clock_);
    if (before.follows_timestamps == clock_.follows_timestamps || !store_.timed()) return;
    table_.SpoilSnapshot();  // One that holds changes back has been waited for.
    // Times in steps would all look ancient, so keys from before the first timestamps count from
    // now. Those of this step get their own.
    for (int64_t row = 0; row < store_.end(); ++row) store_.Time(row) = clock_.now;
    for (size_t i = 0; i < lookups_.size(); ++i) {
      ForEachTime(i, [](int64_t, int64_t& time) { time = kNoTimestamp; });
    }
    table_.pending_.SetTimes([&](const PendingKeys::Entry&) { return clock_.now; });
    table_.changes_.Restart(0);
  }

  // Calls change(id, time) for each id of a lookup that has a row with a time.
  template <class Change>
  void ForEachTime(size_t lookup, Change change) const {
    constexpr int64_t kAhead = 24;
    const auto [rows, ids] = lists_[lookup];
    for (int64_t i = 0; store_.timed() && i < ids; ++i) {
      if (i + kAhead < ids && rows[i + kAhead] < kLeftOut) {
        PrefetchLine(&store_.Time(rows[i + kAhead]));
      }
      if (rows[i] < kLeftOut) change(i, store_.Time(rows[i]));
    }
  }

  HostTable& table_;
  const std::unique_lock<std::shared_mutex> lock_;
  RowStore& store_;
  const std::vector<KeyGradient>& lookups_;
  const float learning_rate_, weight_decay_;
  StepOutcome* const outcome_;
  GradientTransform transform_;
  AbsentRows absent_;
  NewRows new_rows_{table_};
  TableClock clock_;
  std::vector<Buffer<Row>> resolved_;
  std::vector<RowList> lists_;  // each lookup's rows, then the new ones, then the absent ones
  Evictor evictor_{table_};
  std::optional<PinnedRows> pinned_;
  std::vector<BagGradient<float>> gradients_;
  std::optional<RowSums> sums_;
};

std::unique_ptr<Table::Transaction> HostTable::BeginStep(const Update& update) {
  return std::make_unique<Step>(*this, update);
}

double HostTable::SquaredNorm(const std::vector<KeyGradient>& gradients, const Workers& workers) {
  return Step(*this, {this, &gradients, /*learning_rate=*/0}).SquaredNorm(workers);
}

bool HostTable::IsFinite(const KeyGradient& gradient) const {
  return mxrec::IsFinite(gradient.gradient, dim());
}

}  // namespace mxrec
