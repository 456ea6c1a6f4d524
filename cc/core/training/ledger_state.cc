// Ledger: saving the gradients of a half-finished accumulation. Keras saves their tickets with the
// optimizer, so a restored table must still honour those tickets.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "cc/core/base/error.h"
#include "cc/core/pooling/pool_gradient.h"
#include "cc/core/training/ledger.h"

namespace mxrec {
namespace {

void AppendTerms(const KeyGradient& lookup, int dim, HeldGradients& held) {
  const BagGradient<float>& gradient = lookup.gradient;
  const Bags& bags = gradient.reduction.bags;
  for (int64_t bag = 0; bag < bags.count(); ++bag) {
    const float divisor = gradient.Divisor(bag);
    for (int64_t i = bags.Start(bag); i < bags.Start(bag + 1); ++i) {
      if (gradient.rows[i] == kLeftOut) continue;
      held.keys.push_back(lookup.keys[i]);
      held.shares.push_back(gradient.Share(i, divisor));
      held.times.push_back(lookup.Time(i));
      if (lookup.strings != nullptr) held.strings.Add(lookup.keys[i], lookup.strings[i]);
      for (int d = 0; d < dim; ++d) {
        const bool lost = gradient.winners != nullptr && gradient.winners[bag * dim + d] != i;
        held.upstream.push_back(lost ? 0 : gradient.Upstream(bag, dim)[d]);
      }
    }
  }
}

// For each of the held keys. Empty if none has a string.
std::vector<std::string_view> StringsOfTerms(const HeldGradients& held) {
  if (held.keys.empty() || held.strings.keys.empty()) return {};
  std::unordered_map<int64_t, std::string_view> by_key;
  for (const int64_t key : held.keys) by_key[key];
  held.strings.ForEach([&](int64_t key, std::string_view text) {
    if (const auto found = by_key.find(key); found != by_key.end()) found->second = text;
  });
  std::vector<std::string_view> strings;
  for (const int64_t key : held.keys) strings.push_back(by_key[key]);
  return strings;
}

}  // namespace

HeldGradients Ledger::ExportHeld() const {
  const std::lock_guard lock(mutex_);
  std::map<int64_t, int> slots_by_age;
  for (const auto& [slot, entry] : entries_) {
    if (entry.loss_scale != 0) slots_by_age[entry.serial] = slot;
  }
  HeldGradients held;
  for (const auto& [serial, slot] : slots_by_age) {
    const Entry& entry = entries_.at(slot);
    const int64_t before = held.keys.size();
    AppendTerms(entry.gradient, table_.dim(), held);
    const int64_t terms = held.keys.size() - before;
    held.entries.insert(held.entries.end(), {slot, entry.generation, terms});
    held.loss_scales.push_back(entry.loss_scale);
    held.latest.push_back(entry.gradient.latest);
  }
  return held;
}

void Ledger::Import(HeldGradients saved, const std::function<void()>& import_rows) {
  struct Owner {
    HeldGradients held;
    std::vector<Row> rows;
    std::vector<std::string_view> strings = {};
  };
  const int64_t terms = saved.keys.size(), dim = table_.dim();
  const auto owner = std::make_shared<Owner>(Owner{std::move(saved), std::vector(terms, kNoRow)});
  const HeldGradients& held = owner->held;
  const auto require = [&](bool sound) {
    if (sound) return;
    Fail(Error::Code::kDataLoss, "The saved table '", table_.name(),
         "' is damaged: its accumulated gradients are inconsistent.");
  };
  const int64_t count = held.loss_scales.size();
  require(held.entries.size() == 3 * held.loss_scales.size() &&
          held.latest.size() == held.loss_scales.size() && held.times.size() == held.keys.size() &&
          held.shares.size() == held.keys.size() && held.upstream.size() == held.keys.size() * dim);
  require(held.strings.IsSound());
  owner->strings = StringsOfTerms(held);

  std::map<int, Entry> restored;
  int64_t first = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = held.entries[3 * i], size = held.entries[3 * i + 2];
    require(slot >= 0 && slot < kSlots && restored.count(slot) == 0 && size >= 0 &&
            size <= terms - first && std::isnormal(held.loss_scales[i]));
    Entry& entry = restored[slot];
    entry.gradient = {{{Bags::OfWidth(size, 1), Mode::kSum, held.shares.data() + first},
                       owner->rows.data() + first,
                       nullptr,
                       held.upstream.data() + first * dim},
                      held.keys.data() + first,
                      /*index_version=*/0,
                      held.times.data() + first,
                      held.latest[i]};
    if (!owner->strings.empty()) entry.gradient.strings = owner->strings.data() + first;
    entry.owner = owner;
    entry.bytes = size * (24 + 4 * dim);
    entry.loss_scale = held.loss_scales[i];
    require(IsFinite(entry.gradient.gradient, dim));
    first += size;
  }
  require(first == terms);

  const std::lock_guard lock(mutex_);
  import_rows();
  for (int64_t i = 0; i < count; ++i) {
    const int slot = held.entries[3 * i];
    Drop(slot);
    Entry& entry = entries_.insert(restored.extract(slot)).position->second;
    entry.serial = ++parked_;
    entry.parked_at = applied_;
    bytes_ += entry.bytes;
    entry.generation = held.entries[3 * i + 1];
  }
}

}  // namespace mxrec
