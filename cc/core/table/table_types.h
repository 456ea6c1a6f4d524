// What the methods of Table take and return.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cc/core/bags/bag_gradient.h"
#include "cc/core/base/element_types.h"
#include "cc/core/optimizers/constraint.h"
#include "cc/core/optimizers/gradient_transform.h"
#include "cc/core/optimizers/optimizers.h"
#include "cc/core/table/eviction.h"
#include "cc/core/table/initializer.h"
#include "cc/core/table/key_strings.h"
#include "cc/core/table/latest_times.h"
#include "cc/core/table/pending_keys.h"
#include "cc/core/table/usage.h"

namespace mxrec {

struct TableOptions {
  // The policy by which it scores its keys, whether or not it evicts by them.
  WhenFull scoring() const {
    return counts_keys && when_full == WhenFull::kError ? WhenFull::kLfu : when_full;
  }

  std::string name;
  int dim = 1;
  RowType row_type = RowType::kFloat32;
  int64_t capacity = kMaxRows;
  std::string capacity_argument;  // the setting to name when the table is full, if one applies
  WhenFull when_full = WhenFull::kError;
  bool counts_keys = false;
  int64_t halving_period = 1;  // see UsageClock
  std::optional<int64_t> padding_idx;
  std::vector<int64_t> padding_keys;
  bool masks_zero = false;
  bool keeps_strings = false;
  // Whether it starts with no optimizer state, as a server's table. It can then neither step nor be
  // saved whole. This goes with the contents in Adopt.
  bool rows_only = false;
  Initializer initializer;
  uint64_t seed = 0;
  // Whether it has no optimizer of its own. The next two then change: see Table::Follow.
  bool follows = false;
  Optimizer optimizer = Sgd(Hyperparameters({}));
  float weight_decay = 0;
  GradientTransform transform;
  Constraint constraint;
  // Whether weight decay and the penalty reach the rows that a step lacks. See absent_rows.h.
  bool decays_absent_rows = false;

  // With folders, `ram_rows` of the capacity are in RAM and the rest in files there.
  std::vector<std::string> ssd_folders;
  int64_t ram_rows = 0;

  // A step adds `count_weight` to a key's count for each occurrence, and the key gets its row when
  // the count reaches `access_threshold`. 0 admits every key at once.
  uint32_t access_threshold = 0;
  uint32_t count_weight = 1;
  std::optional<int64_t> eviction_threshold;
};

// The optimizer that is about to step a table that follows.
struct Leader {
  int64_t id;  // no other optimizer has it
  Optimizer rule;
  float weight_decay = 0;
  std::optional<int64_t> steps = {};  // how many it has taken, unless the table is to count them
};

struct LookupRequest {
  const int64_t* keys = nullptr;
  Reduction<float> reduction;
  // Unpooled, bags hold one id each, and padding keys read their own rows.
  bool pooled = true;
  // What a key without a row reads: these dim values or, if null, its initial values.
  const float* default_row = nullptr;
  int64_t send_count = 0;  // if positive, the most distinct keys allowed
  // An update of these keys should follow, so rows that are on disk are brought into RAM.
  bool before_update = false;
};

// Query q leaves out the keys from excluded[exclude_splits[q]] up to that of the next query.
struct SearchRequest {
  const float* queries;  // [count, dim]
  int64_t count;
  int64_t k;
  bool cosine;
  const int64_t* excluded;
  const int64_t* exclude_splits;
};
// Fills the places for which a search has no key, with a score of minus infinity.
inline constexpr int64_t kNoKeyFound = -1;

// Keys are drawn by their counts to this power. A float holds every such weight.
struct DrawRequest {
  int64_t count;
  double power;
  uint64_t seed;
};
inline constexpr double kMostPower = 4;

struct Drawn {
  double total_weight;
  uint64_t stream;  // follows from the seed, and from the number of the table's earlier draws
};

// Where a search or a draw writes its keys, each with its score or its weight.
struct FoundKeys {
  float* values;
  int64_t* keys;
  // Unless empty, it is given the string of each key, from any thread.
  std::function<void(int64_t place, std::string_view)> take_string = {};
};

// The gradient of one lookup. Its row numbers are used only if no key has left since
// `index_version`.
struct KeyGradient {
  BagGradient<float> gradient;
  const int64_t* keys = nullptr;
  uint64_t index_version = 0;                 // 0 is never current
  const int64_t* times = nullptr;             // one an id, or null
  int64_t latest = kNoTimestamp;              // the batch's largest timestamp
  const uint32_t* occurrences = nullptr;      // how many ids each stands for, or null for one
  TimeScales other_times = {};                // of the step's ids that went to other ranks
  const std::string_view* strings = nullptr;  // what each key was hashed from, or null
  std::optional<int64_t> all_ids = {};        // how many its rank sent to all, if it came from one
  int64_t shard_keys = 0;  // how many that rank holds, if the table is split among the ranks
  const LatestTimes* all_latest = nullptr;  // of all that rank's ids
  // True if it is known to add at most SafeRange::kGradient times its scale to any one row. If this
  // is true of all of a step's gradients, their scales must add up to 1 at most.
  bool in_safe_range = false;

  int64_t ids() const { return gradient.reduction.bags.ids(); }
  int64_t Time(int64_t i) const { return times != nullptr ? times[i] : kNow; }
  int64_t TimeAt(int64_t i, int64_t now) const { return Time(i) != kNow ? Time(i) : now; }
  uint32_t Occurrences(int64_t i) const { return occurrences != nullptr ? occurrences[i] : 1; }
  TimeScales AllTimes() const {
    TimeScales all = other_times;
    all.Add(latest);
    for (int64_t i = 0, count = times != nullptr ? ids() : 0; i < count; ++i) {
      if (times[i] != kNow) all.Add(times[i]);
    }
    return all;
  }
  void AddTimesTo(LatestTimes& all) const {
    if (all_latest != nullptr) return all.Add(*all_latest);
    all.Add(latest, /*ids=*/0);
    // The ids of one sample follow each other, and have one time.
    for (int64_t i = 0, next = 0, count = times != nullptr ? ids() : 0; i < count; i = next) {
      while (next < count && times[next] == times[i]) ++next;
      if (times[i] != kNow) all.Add(times[i], next - i);
    }
  }
};

inline int64_t CountIds(const std::vector<KeyGradient>& lookups) {
  int64_t ids = 0;
  for (const KeyGradient& lookup : lookups) ids += lookup.ids();
  return ids;
}

// Whatever keeps some arrays alive.
using Owners = std::vector<std::shared_ptr<const void>>;

// What became of a step. After kOverflowed, some rows are as they were, since their update was not
// finite, and the rest have stepped. kNotFinite is a gradient that is not, and changes nothing.
enum class StepOutcome { kApplied, kNothingToApply, kNotFinite, kOverflowed };

constexpr bool IsSkipped(StepOutcome outcome) {
  return outcome == StepOutcome::kNotFinite || outcome == StepOutcome::kOverflowed;
}

// Unless empty, it is called once nothing else can fail. If it throws, nothing changes.
using BeforeCommit = std::function<void()>;

// See absent_rows.h.
struct DecayCounters {
  int64_t batch_ids = 0;  // about the most that a recent step has had
  // What weight decay has left of the initial values of a key that has no row yet.
  double initial_scale = 1;
};

// What a table counts, and saves beside its rows.
struct TableCounters {
  int64_t step = 0;
  uint64_t seed = 0;
  int64_t inserted = 0;
  int64_t evicted = 0;
  TableClock clock = {};
  UsageClock usage = {};
  DecayCounters decay = {};
};

struct TableStats {
  int64_t keys, pending_keys, disk_keys;
  int64_t bytes, disk_bytes;
  int64_t reads, misses;  // see HostTable::reads_
  // The ids that lookups have read, padding aside, and those of them that had no row.
  int64_t looked_up, missed;
  int64_t left_out;  // saved rows for which Merge had no room
  TableCounters counters;
  uint64_t version;
  int64_t delta_base;  // the checkpoint that a delta would follow, or 0
};

// `count` keys, each with dim values, state_width() floats of optimizer state, the time when it
// was last trained, and a score. The last three may be null: they are then left out of an export,
// and start afresh in an import. If `half_width_values` is not null, it replaces `values`.
template <class Integer, class Float, class Bits>
struct TableArrays {
  Integer* keys = nullptr;
  Float* values = nullptr;
  Float* state = nullptr;
  Integer* times = nullptr;
  Integer* scores = nullptr;
  Bits* half_width_values = nullptr;
};
using ExportArrays = TableArrays<int64_t, float, uint16_t>;
using ImportArrays = TableArrays<const int64_t, const float, const uint16_t>;
// `times` must be null unless the table is `timed`, and the last two unless it has such things.
using AllocateExport = std::function<ExportArrays(int64_t count, bool timed)>;

// A table is exported in one piece, or in many by passing each piece's `next` as the next `start`.
struct ExportRange {
  int64_t start = 0;
  int64_t max_bytes = std::numeric_limits<int64_t>::max();  // roughly
  uint64_t version = 0;    // unless 0, it is an error if the table is at another
  bool strings = false;    // whether the rows' strings are wanted
  bool rows_only = false;  // whether optimizer state and pending keys are not
  bool by_key = false;     // whether the piece's rows are to be in the order of their keys
};

struct SnapshotRequest {
  int64_t checkpoint;  // what it will be saved as, which is not 0
  bool delta = false;  // only what has changed since the last save, or since Adopt
  // The bytes that its copies of changed rows may take, beside those of one call.
  int64_t most_backlog = 0;
  // What becomes of a change that the snapshot has no room for, or cannot outlast. If this is set,
  // it waits for another thread to read the snapshot. If not, it spoils the snapshot.
  bool holds_changes_back = false;
};

// What a pending or a removed key takes in a piece, at most.
inline constexpr int64_t kEntryBytes = 24;

struct Exported {
  std::vector<PendingKeys::Entry> pending;
  std::vector<int64_t> removed;
  TableCounters counters;
  int64_t next = 0;         // 0 after the last piece
  KeyStrings strings = {};  // in the order of the rows
  const char* rule = "";    // the name of the one whose state they have
};

struct SavedPiece {
  ImportArrays rows;
  int64_t count = 0;
  TableCounters counters;
  std::vector<PendingKeys::Entry> pending = {};
  std::vector<int64_t> removed = {};
  bool delta = false;       // only a delta may name keys that the table has already
  KeyStrings strings = {};  // those of keys that get no row are passed over
  RowType half_width_type = RowType::kFloat32;  // the type of rows.half_width_values
  // From Table::RuleFor: the rule of rows.state. Without one, that is the table's present rule.
  std::optional<Optimizer> rule = {};
};

}  // namespace mxrec
