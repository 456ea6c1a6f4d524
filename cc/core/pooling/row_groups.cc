#include "cc/core/pooling/row_groups.h"

#include <algorithm>
#include <numeric>

#include "cc/core/base/error.h"

namespace mxrec {
namespace {

// Neighbouring rows may share a cache line, so 2^4 of them stay in one part. The bits just above
// pick the part: the highest bits would not do, as frequent keys arrive first and get low rows.
constexpr int kNeighbourBits = 4;
constexpr int kMaxPartBits = 8;
constexpr int kMaxDigitBits = 11;
constexpr int64_t kChunkIds = 16384;

int BitWidth(uint64_t x) { return x == 0 ? 0 : 64 - __builtin_clzll(x); }

// Calls use(load(i)) for each i in [begin, end), with the loads of several ahead of their uses. A
// processor that never runs a load past an unresolved store, as under many hypervisors, would else
// take these loops one item at a time.
template <class Load, class Use>
[[gnu::always_inline]] inline void InBatches(int64_t begin, int64_t end, Load load, Use use) {
  for (; begin + 4 <= end; begin += 4) {
    const auto a = load(begin), b = load(begin + 1), c = load(begin + 2), d = load(begin + 3);
    use(a), use(b), use(c), use(d);
  }
  for (; begin < end; ++begin) use(load(begin));
}

// The same for a counting sort, which writes item(i) to out[next[pile(row)]++].
template <class ItemAt, class Pile>
[[gnu::always_inline]] inline void Place(int64_t begin, int64_t end, ItemAt item, Pile pile,
                                         uint32_t* next, Item* out) {
  for (; begin + 4 <= end; begin += 4) {
    const Item a = item(begin), b = item(begin + 1), c = item(begin + 2), d = item(begin + 3);
    const uint32_t w = next[pile(a.row)]++, x = next[pile(b.row)]++;
    const uint32_t y = next[pile(c.row)]++, z = next[pile(d.row)]++;
    asm volatile("" ::: "memory");  // or the compiler would mix these stores in among the loads
    out[w] = a, out[x] = b, out[y] = c, out[z] = d;
  }
  for (; begin < end; ++begin) out[next[pile(item(begin).row)]++] = item(begin);
}

// Ids of one bag share a source, unless a weight or a maximum tells them apart.
template <class A>
bool HasSourcePerId(const BagGradient<A>& gradient) {
  return gradient.reduction.weights != nullptr || gradient.winners != nullptr;
}

template <class A>
int64_t CountSources(const BagGradient<A>& gradient) {
  const Bags& bags = gradient.reduction.bags;
  return HasSourcePerId(gradient) ? bags.ids() : bags.count();
}

void CheckSize(int64_t items, int64_t sources) {
  if (std::max(items, sources) <= kMaxIds) return;
  FailInvalid("One step takes at most ", kMaxIds, " ids and as many bags, but got ",
              std::max(items, sources), ". Use a smaller batch.");
}

// Writes the sources of some bags, and places each id's item. The gradient's sources start at
// number `first_source`.
template <class A, class Pile>
[[gnu::always_inline]] inline void PlaceTerms(const BagGradient<A>& gradient, int dim,
                                              int64_t first_bag, int64_t end_bag,
                                              int64_t first_source, Source<A>* sources, Pile pile,
                                              uint32_t* next, Item* items) {
  const Bags bags = gradient.reduction.bags;
  const Row* const rows = gradient.rows;
  const bool per_id = HasSourcePerId(gradient);
  if (per_id || bags.one_id_each()) {
    const auto item = [=](int64_t i) {
      return Item{rows[i], static_cast<uint32_t>(first_source + i)};
    };
    Place(bags.Start(first_bag), bags.Start(end_bag), item, pile, next, items);
  }
  if (bags.one_id_each() && !per_id) {
    // Every divisor is 1.
    const A *const upstream = gradient.upstream, scale = gradient.scale;
    const int64_t stride = gradient.stride != 0 ? gradient.stride : dim;
    for (int64_t i = first_bag; i < end_bag; ++i)
      sources[first_source + i] = {upstream + i * stride, nullptr, scale, 0};
    return;
  }
  for (int64_t bag = first_bag, i = bags.Start(first_bag); bag < end_bag; ++bag) {
    const int64_t bag_end = bags.Start(bag + 1);
    const A divisor = gradient.Divisor(bag);
    const A* const upstream = gradient.Upstream(bag, dim);
    if (per_id) {
      const int32_t* const winners = gradient.winners ? gradient.winners + bag * dim : nullptr;
      for (; i < bag_end; ++i) {
        sources[first_source + i] = {upstream, winners, gradient.scale * gradient.Share(i, divisor),
                                     static_cast<int32_t>(i)};
      }
    } else {
      const uint32_t source = first_source + bag;
      sources[source] = {upstream, nullptr, gradient.scale * gradient.Share(i, divisor), 0};
      Place(i, bag_end, [=](int64_t id) { return Item{rows[id], source}; }, pile, next, items);
      i = bag_end;
    }
  }
}

}  // namespace

template <class A>
RowGroups<A>::RowGroups(const std::vector<BagGradient<A>>& gradients, int dim, int64_t row_count,
                        const Workers& workers)
    : dim_(dim), row_count_(row_count) {
  int64_t items = 0, sources = 0;
  for (const BagGradient<A>& gradient : gradients) {
    const Bags& bags = gradient.reduction.bags;
    const int64_t grain = workers.Grain(bags.ids() + bags.count(), kChunkIds);
    for (int64_t i = 0; i < bags.Parts(grain); ++i) {
      const auto [first, end] = bags.Part(i, grain);
      if (first < end) chunks_.push_back({&gradient, first, end, items, sources});
    }
    items += bags.ids();
    sources += CountSources(gradient);
  }
  CheckSize(items, sources);
  const int64_t tasks = items / RowsPerTask(dim);
  part_bits_ = std::min(kMaxPartBits, BitWidth(tasks / 4));

  sources_ = Uninitialized<Source<A>>(sources);
  dealt_ = Uninitialized<Item>(items);
  // Each part has one item more, which ends its list of runs.
  front_ = Uninitialized<Item>(items + parts());
  back_ = Uninitialized<Item>(items + parts());
  bounds_.resize(chunks_.size() * (parts() + 1));
  workers.For(chunks_.size(), [this](int64_t chunk) { Deal(chunk); });

  part_starts_.assign(parts() + 1, 1);
  part_starts_[0] = 0;
  for (size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    const uint32_t* const bounds = Bounds(chunk);
    for (int64_t part = 0; part < parts(); ++part) {
      part_starts_[part + 1] += bounds[part + 1] - bounds[part];
    }
  }
  std::partial_sum(part_starts_.begin(), part_starts_.end(), part_starts_.begin());
}

template <class A>
void RowGroups<A>::Deal(int64_t index) {
  const Chunk chunk = chunks_[index];
  const BagGradient<A>& gradient = *chunk.gradient;
  const Bags bags = gradient.reduction.bags;
  const Row* const rows = gradient.rows;
  const int64_t begin = bags.Start(chunk.first_bag), end = bags.Start(chunk.end_bag);
  // Ids without a row go to a last pile, which no part reads.
  const uint32_t padding = parts();
  const auto pile = [padding](Row row) {
    return row >= kLeftOut ? padding : (row >> kNeighbourBits) & (padding - 1);
  };

  uint32_t next[(1 << kMaxPartBits) + 1] = {};
  bool stray = false;
  const auto row_at = [rows](int64_t i) { return rows[i]; };
  InBatches(begin, end, row_at, [&, limit = row_count_](Row row) {
    ++next[pile(row)];
    stray |= (row >= limit) & (row < kLeftOut);
  });
  if (stray) FailStrayRow(row_count_);
  uint32_t start = chunk.first_item + begin;
  for (uint32_t p = 0; p <= padding; ++p) start += std::exchange(next[p], start);
  std::copy_n(next, padding + 1, Bounds(index));

  PlaceTerms(gradient, dim_, chunk.first_bag, chunk.end_bag, chunk.first_source, sources_.get(),
             pile, next, dealt_.get());
}

template <class A>
Runs<A> RowGroups<A>::Sort(int64_t part) {
  // The sort key is the row number less the bits that the whole part shares.
  constexpr uint32_t kNeighbours = (1 << kNeighbourBits) - 1;
  const int part_bits = part_bits_;
  const auto keyed = [=](Item item) {
    return Item{(item.row >> part_bits & ~kNeighbours) | (item.row & kNeighbours), item.index};
  };
  const auto row_of = [=, shared = static_cast<Row>(part) << kNeighbourBits](uint32_t key) {
    return (key & ~kNeighbours) << part_bits | shared | (key & kNeighbours);
  };
  Item* items = &front_[part_starts_[part]];
  Item* spare = &back_[part_starts_[part]];
  uint32_t size = 0;
  for (size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    const uint32_t* const bounds = Bounds(chunk) + part;
    std::transform(dealt_.get() + bounds[0], dealt_.get() + bounds[1], items + size, keyed);
    size += bounds[1] - bounds[0];
  }

  const int key_bits = std::max(kNeighbourBits, BitWidth(row_count_) - part_bits);
  const int widest = std::clamp(BitWidth(size), 4, kMaxDigitBits);
  const int passes = (key_bits + widest - 1) / widest;
  const int digit_bits = (key_bits + passes - 1) / passes;
  const uint32_t digits = 1 << digit_bits;
  for (int shift = 0; shift < key_bits && size > 1; shift += digit_bits) {
    const auto digit = [=](Row row) { return row >> shift & (digits - 1); };
    uint32_t next[1 << kMaxDigitBits];
    std::fill_n(next, digits, 0);
    InBatches(
        0, size, [&](int64_t i) { return digit(items[i].row); }, [&](uint32_t d) { ++next[d]; });
    for (uint32_t d = 0, start = 0; d < digits; ++d) start += std::exchange(next[d], start);
    Place(0, size, [=](int64_t i) { return items[i]; }, digit, next, spare);
    std::swap(items, spare);
  }

  // Every item is written as a run's start, and stays only if its row is new.
  int64_t count = 0;
  Row previous = kNoRow;
  InBatches(
      0, size, [&](uint32_t i) { return Item{items[i].row, i}; },
      [&](Item start) {
        spare[count] = start;
        count += start.row != std::exchange(previous, start.row);
      });
  for (int64_t r = 0; r < count; ++r) spare[r].row = row_of(spare[r].row);
  spare[count] = {kNoRow, size};
  return {spare, count, items, sources_.get(), dim_};
}

template class RowGroups<float>;
template class RowGroups<double>;

NumberedGroups::NumberedGroups(const std::vector<BagGradient<float>>& gradients, int dim, Row count)
    : dim_(dim), runs_(Uninitialized<Item>(count + 1)) {
  // Ids without a row go last, where no run reads.
  std::vector<uint32_t> counts(count + 1);
  uint32_t* const next = counts.data();
  int64_t items = 0, sources = 0;
  bool stray = false;
  for (const BagGradient<float>& gradient : gradients) {
    const auto row_at = [rows = gradient.rows](int64_t i) { return rows[i]; };
    InBatches(0, gradient.reduction.bags.ids(), row_at, [&](Row row) {
      ++next[std::min(row, count)];
      stray |= (row >= count) & (row < kLeftOut);
    });
    items += gradient.reduction.bags.ids();
    sources += CountSources(gradient);
  }
  CheckSize(items, sources);
  if (stray) FailStrayRow(count);
  if (std::count(next, next + count, 0) > 0)
    FailInvalid("The gradient leaves out one of its rows.");
  for (uint32_t row = 0, start = 0; row <= count; ++row) {
    runs_[row] = {row, start};
    start += std::exchange(next[row], start);
  }

  sources_ = Uninitialized<Source<float>>(sources);
  items_ = Uninitialized<Item>(items);
  int64_t first_source = 0;
  for (const BagGradient<float>& gradient : gradients) {
    PlaceTerms(
        gradient, dim, 0, gradient.reduction.bags.count(), first_source, sources_.get(),
        [=](Row row) { return std::min(row, count); }, next, items_.get());
    first_source += CountSources(gradient);
  }
}

}  // namespace mxrec
