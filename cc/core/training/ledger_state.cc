#include "cc/core/training/ledger_state.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "cc/core/base/error.h"
#include "cc/core/pooling/pool_gradient.h"

namespace mxrec {
namespace {

void AppendTerms(const KeyGradient& lookup, int dim, AccumulatedGradients& accumulated) {
  const BagGradient<float>& gradient = lookup.gradient;
  const Bags& bags = gradient.reduction.bags;
  for (int64_t bag = 0; bag < bags.count(); ++bag) {
    const float divisor = gradient.Divisor(bag);
    for (int64_t i = bags.Start(bag); i < bags.Start(bag + 1); ++i) {
      if (gradient.rows[i] == kLeftOut) continue;
      accumulated.keys.push_back(lookup.keys[i]);
      accumulated.shares.push_back(gradient.Share(i, divisor));
      accumulated.times.push_back(lookup.Time(i));
      if (lookup.strings != nullptr) accumulated.strings.Add(lookup.keys[i], lookup.strings[i]);
      for (int d = 0; d < dim; ++d) {
        const bool lost = gradient.winners != nullptr && gradient.winners[bag * dim + d] != i;
        accumulated.upstream.push_back(lost ? 0 : gradient.Upstream(bag, dim)[d]);
      }
    }
  }
}

// Returns the string of each term's key, or no strings if no key has one.
std::vector<std::string_view> StringsOfTerms(const AccumulatedGradients& accumulated) {
  if (accumulated.keys.empty() || accumulated.strings.keys.empty()) return {};
  std::unordered_map<int64_t, std::string_view> by_key;
  for (const int64_t key : accumulated.keys) by_key[key];
  accumulated.strings.ForEach([&](int64_t key, std::string_view text) {
    if (const auto found = by_key.find(key); found != by_key.end()) found->second = text;
  });
  std::vector<std::string_view> strings;
  for (const int64_t key : accumulated.keys) strings.push_back(by_key[key]);
  return strings;
}

}  // namespace

AccumulatedGradients ExportAccumulated(const Ledger& ledger) {
  const auto lock = ledger.Lock();
  std::map<int64_t, int> slots_by_age;
  for (const auto& [slot, entry] : ledger.entries()) {
    if (entry.loss_scale != 0) slots_by_age[entry.serial] = slot;
  }
  AccumulatedGradients accumulated;
  for (const auto& [serial, slot] : slots_by_age) {
    const Ledger::Entry& entry = ledger.entries().at(slot);
    const int64_t before = accumulated.keys.size();
    AppendTerms(entry.gradient, ledger.table().dim(), accumulated);
    const int64_t terms = accumulated.keys.size() - before;
    accumulated.entries.insert(accumulated.entries.end(), {slot, entry.generation, terms});
    accumulated.loss_scales.push_back(entry.loss_scale);
    accumulated.latest.push_back(entry.gradient.latest);
  }
  return accumulated;
}

void ImportAccumulated(Ledger& ledger, AccumulatedGradients saved,
                       const std::function<void()>& import_rows) {
  struct Owner {
    AccumulatedGradients accumulated;
    std::vector<Row> rows;
    std::vector<std::string_view> strings = {};
  };
  const int64_t terms = saved.keys.size(), dim = ledger.table().dim();
  const auto owner = std::make_shared<Owner>(Owner{std::move(saved), std::vector(terms, kNoRow)});
  const AccumulatedGradients& accumulated = owner->accumulated;
  const auto require = [&](bool sound) {
    if (sound) return;
    Fail(Error::Code::kDataLoss, "The saved table '", ledger.table().name(),
         "' is damaged: its accumulated gradients are inconsistent.");
  };
  const int64_t count = accumulated.loss_scales.size();
  require(accumulated.entries.size() == 3 * accumulated.loss_scales.size() &&
          accumulated.latest.size() == accumulated.loss_scales.size() &&
          accumulated.times.size() == accumulated.keys.size() &&
          accumulated.shares.size() == accumulated.keys.size() &&
          accumulated.upstream.size() == accumulated.keys.size() * dim);
  require(accumulated.strings.IsSound());
  owner->strings = StringsOfTerms(accumulated);

  Ledger::Entries restored;
  int64_t first = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = accumulated.entries[3 * i], size = accumulated.entries[3 * i + 2];
    require(slot >= 0 && slot < kTicketSlots && restored.count(slot) == 0 && size >= 0 &&
            size <= terms - first && std::isnormal(accumulated.loss_scales[i]));
    Ledger::Entry& entry = restored[slot];
    entry.gradient = {{{Bags::OfWidth(size, 1), Mode::kSum, accumulated.shares.data() + first},
                       owner->rows.data() + first,
                       nullptr,
                       accumulated.upstream.data() + first * dim},
                      accumulated.keys.data() + first,
                      /*index_version=*/0,
                      accumulated.times.data() + first,
                      accumulated.latest[i]};
    if (!owner->strings.empty()) entry.gradient.strings = owner->strings.data() + first;
    entry.owner = owner;
    entry.bytes = size * (24 + 4 * dim);
    entry.loss_scale = accumulated.loss_scales[i];
    entry.generation = accumulated.entries[3 * i + 1];
    require(IsFinite(entry.gradient.gradient, dim));
    first += size;
  }
  require(first == terms);

  const auto lock = ledger.Lock();
  import_rows();
  for (int64_t i = 0; i < count; ++i) ledger.Restore(restored.extract(accumulated.entries[3 * i]));
}

}  // namespace mxrec
