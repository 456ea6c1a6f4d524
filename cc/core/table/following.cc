// Table: taking its rule from the optimizer that steps it, and dropping or keeping the rule's
// state.
#include <algorithm>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/table/table.h"

namespace mxrec {
namespace {

constexpr int64_t kPieceBytes = 8 << 20;

}  // namespace

// The arrays of one exported piece.
struct Table::Piece {
  std::vector<int64_t> keys, times, scores;
  std::vector<float> values, state;
  std::vector<uint16_t> half_width_values;
  SavedPiece saved;  // points into them
};

void Table::ForEachPiece(const FunctionRef<void(Piece&)>& use, const Workers& workers) const {
  ExportRange range{/*start=*/0, kPieceBytes};
  range.strings = options_.keeps_strings;
  Piece piece;
  const auto allocate = [&](int64_t count, bool timed) {
    const auto sized = [](auto& array, int64_t size) {
      array.resize(size);
      return size > 0 ? array.data() : nullptr;
    };
    const int64_t half_width_count = bare_layout_.half_width() ? count * dim() : 0;
    const ExportArrays out{sized(piece.keys, count),
                           sized(piece.values, count * dim() - half_width_count),
                           sized(piece.state, count * stored().state_width()),
                           sized(piece.times, timed ? count : 0),
                           sized(piece.scores, scored() ? count : 0),
                           sized(piece.half_width_values, half_width_count)};
    piece.saved.rows = {out.keys,  out.values, out.state,
                        out.times, out.scores, out.half_width_values};
    piece.saved.count = count;
    return out;
  };
  do {
    Exported exported{{}, {}, counters_};
    ExportRows(range, allocate, workers, exported);
    piece.saved.counters = counters_;
    piece.saved.pending = std::move(exported.pending);
    piece.saved.strings = std::move(exported.strings);
    piece.saved.half_width_type = options_.row_type;
    use(piece);
    range.start = exported.next;
  } while (range.start != 0);
}

std::unique_ptr<Table> Table::EmptyWith(const Optimizer& rule) const {
  TableOptions options = options_;
  options.optimizer = rule;
  return Another(std::move(options));
}

void Table::Rebuild(const Optimizer& rule, bool keeps_state, const Workers& workers) {
  const std::unique_ptr<Table> staged = EmptyWith(rule);
  const int width = state_width();
  const auto copy = [&](Piece& piece) {
    if (!keeps_state) piece.saved.rows.state = nullptr;
    for (auto row = piece.state.begin(); keeps_state && row < piece.state.end(); row += width) {
      if (!std::equal(row, row + width, layout_.initial_state())) continue;
      std::copy_n(staged->layout_.initial_state(), width, row);
    }
    staged->Merge(piece.saved, workers);
  };
  ForEachPiece(copy, workers);
  Exchange(*staged, /*checkpoint=*/0);
}

void Table::Follow(const Leader& leader, const Workers& workers) {
  auto lock = LockBesideSnapshot();
  const bool keeps_rows = !leaders_.loaded && leaders_.current == leader.id &&
                          leader.steps.value_or(counters_.step) >= counters_.step &&
                          leader.rule.index() == options_.optimizer.index();
  if (!keeps_rows) {
    lock.unlock();
    lock = WriteLock();
  }
  if (!options_.follows) FailInvalid("Table '", name(), "' has an optimizer of its own.");
  RequireState("train");
  if (!IsCount(leader.steps.value_or(0))) {
    FailInvalid("The optimizer of table '", name(), "' has counted ", *leader.steps, " steps.");
  }
  if (leaders_.loaded || leaders_.current != leader.id) {
    ChangeLeader(leader, workers);
  } else if (leader.steps && *leader.steps < counters_.step && state_width() > 0) {
    // An optimizer is one step behind if its own part of the last step failed.
    if (*leader.steps == 0) {
      Rebuild(leader.rule, /*keeps_state=*/false, workers);
    } else if (*leader.steps + 1 < counters_.step) {
      Fail(Error::Code::kFailedPrecondition, "The optimizer of table '", name(),
           "' was set back to step ", *leader.steps, ", but the table has its state of step ",
           counters_.step, ". Go back with model.set_state_tree or a checkpoint, which restore ",
           "both. To go on with fresh state, call table.reset_optimizer().");
    }
  }
  if (leader.rule.index() != options_.optimizer.index()) Rebuild(leader.rule, false, workers);
  options_.optimizer = leader.rule;
  options_.weight_decay = leader.weight_decay;
  if (leader.steps && *leader.steps != counters_.step) {
    counters_.step = *leader.steps;
    ++version_;
  }
}

// Keras keeps an optimizer's step count beside its slots, and a new optimizer has taken no step. So
// loaded state is this optimizer's if that has taken at least as many steps, some perhaps while the
// table was frozen. Another leader's state is this one's if it has taken over the very same count.
void Table::ChangeLeader(const Leader& leader, const Workers& workers) {
  if (leaders_.displaced.count(leader.id) > 0) {
    Fail(Error::Code::kFailedPrecondition, "Table '", name(), "' has dropped the state of this ",
         "optimizer, because another has stepped it since. For optimizers that take turns, create ",
         "the layer with an `optimizer` of its own. To resume from a file, load it into a new ",
         "optimizer. To go on with fresh state, call table.reset_optimizer().");
  }
  const bool had_state = state_width() > 0;
  const bool same_rule = leader.rule.index() == options_.optimizer.index();
  const bool continues =
      same_rule && (leaders_.loaded ? leader.steps.value_or(counters_.step) >= counters_.step
                                    : leader.steps == counters_.step && counters_.step > 0);
  RowLayout layout(dim(), leader.rule, options_.row_type);
  if (!continues) {
    if (had_state || !same_rule) Rebuild(leader.rule, /*keeps_state=*/false, workers);
    counters_.step = 0;
    ++version_;
  } else if (counters_.inserted != leaders_.inserted_at_load &&
             !std::equal(layout.initial_state(), layout.initial_state() + state_width(),
                         layout_.initial_state())) {
    // A file does not say where the state starts, so rows assigned since have started elsewhere.
    Rebuild(leader.rule, /*keeps_state=*/true, workers);
  }
  layout_ = std::move(layout);
  if (had_state && leaders_.current.value_or(leader.id) != leader.id) {
    leaders_.displaced.insert(*leaders_.current);
  }
  leaders_.current = leader.id;
  leaders_.loaded = false;
}

void Table::ResetOptimizer(const Workers& workers) {
  const auto lock = WriteLock();
  RequireState("have it reset");
  if (state_width() > 0) {
    Rebuild(options_.follows ? TableOptions().optimizer : options_.optimizer, false, workers);
  }
  counters_.step = 0;
  leaders_ = {};
  ++version_;
}

std::optional<Optimizer> Table::RuleFor(const std::string& saved) const {
  const auto lock = ReadLock();
  if (saved == NameOf(options_.optimizer)) return options_.optimizer;
  return options_.follows ? StandInOptimizer(saved) : std::nullopt;
}

void Table::ImportRows(SavedPiece whole, const Workers& workers) {
  CheckRoomFor(whole);
  const auto lock = WriteLock();
  const auto replace = [&] {
    const std::unique_ptr<Table> staged = Another(options_);
    staged->Merge(whole, workers);
    Exchange(*staged, /*checkpoint=*/0);
  };
  if (rows_only_ || counters_.step == 0) {
    replace();
    return NoteLoad();
  }
  const int64_t width = state_width();
  std::vector<float> state;
  state.reserve(whole.count * width);
  for (int64_t i = 0; i < whole.count; ++i) {
    state.insert(state.end(), layout_.initial_state(), layout_.initial_state() + width);
  }
  TableStats own{};
  CountRows(own);
  // A key's number is its place in `whole`, unless that has a key twice, which Merge refuses.
  DistinctKeys distinct(whole.count + own.keys);
  std::vector<uint32_t> places(whole.count);
  distinct.Add(whole.rows.keys, whole.count, places.data());
  const auto keep_state = [&](Piece& piece) {
    places.resize(piece.keys.size());
    distinct.Add(piece.keys.data(), places.size(), places.data());
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i] >= whole.count) continue;
      std::copy_n(&piece.state[i * width], width, &state[places[i] * width]);
    }
  };
  if (width > 0) ForEachPiece(keep_state, workers);
  whole.rule = options_.optimizer;
  whole.rows.state = state.data();
  whole.counters.step = counters_.step;
  replace();
}

}  // namespace mxrec
