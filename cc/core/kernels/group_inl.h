// Finds which ids of a step share a row. See kernels_inl.h for how it is included.
//
// Which they are is beyond any predictor, so no loop here has a branch that depends on a row.
#pragma once

#include "cc/core/kernels/kernels.h"
#include "cc/core/kernels/lanes_inl.h"

namespace mxrec {
namespace {

template <int kLanes>
int64_t Select(const Row* rows, int64_t count, uint32_t part, uint32_t parts, uint32_t* positions) {
  using L = Lanes<kLanes>;
  using V = typename L::V;
  int64_t kept = 0;
  const auto select = [&](V some, int64_t first) __attribute__((always_inline)) {
    const auto is_mark = L::Equal(some | 1, V{} + kNoRow);
    ToPart(some, parts);
    const auto is_in = L::Equal(some, V{} + part) & ~is_mark;
    L::Compress(is_in, L::Counting(first), positions + kept);
    kept += L::Count(is_in);
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) select(LoadAs<V>(rows + i), i);
  V last = V{} + kNoRow;
  for (int lane = 0; i + lane < count; ++lane) last[lane] = rows[i + lane];
  select(last, i);
  return kept;
}

// One round of giving each id a leader: the index of one id that has the same row. `ids` has the
// indices of these rows, unless they are all.
//
// Every id writes itself to its row's slot, and then follows whoever is there. So the slots need no
// clearing, and no store waits for a load. A slot's number and the high bits of its entry make up
// the whole hash, which no two rows share. Returns how many ids found another row there, and lists
// those in job.to.
template <int kLanes, bool kAll>
int64_t ChooseLeaders(const GroupJob job, const Row* rows, const uint32_t* ids, int64_t count,
                      uint32_t multiplier) {
  using L = Lanes<kLanes>;
  using V = typename L::V;
  const int bits = SlotBits(job.count);
  const auto ids_at = [=](int64_t i) { return kAll ? L::Counting(i) : LoadAs<V>(ids + i); };
  for (int64_t i = 0; i < count; i += kLanes) {
    const V hash = LoadAs<V>(rows + i) * multiplier;
    const V entries = hash << bits | ids_at(i), places = hash >> (32 - bits);
    L::Scatter(L::Within(count - i), entries, job.slots, places);
  }
  int64_t lost = 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    const V own_rows = LoadAs<V>(rows + i), own_ids = ids_at(i), hash = own_rows * multiplier;
    const V found = L::Gather(job.slots, hash >> (32 - bits)) ^ hash << bits;
    const auto valid = L::Within(count - i), has_lost = valid & ~L::Equal(found >> bits, V{});
    if (kAll) {
      Store(job.leaders + i, found & ((1u << bits) - 1));
    } else {
      L::Scatter(valid, found, job.leaders, own_ids);
    }
    L::Compress(has_lost, own_rows, job.to.rows + lost);
    L::Compress(has_lost, own_ids, job.to.positions + lost);
    lost += L::Count(has_lost);
  }
  return lost;
}

template <int kLanes>
Grouped Group(const GroupJob& given) {
  using L = Lanes<kLanes>;
  using V = typename L::V;
  const GroupJob job = given;
  const int64_t count = job.count;
  int64_t lost = ChooseLeaders<kLanes, true>(job, job.ids.rows, nullptr, count, kGolden);
  for (uint64_t salt = job.salt; lost > 0; ++salt) {
    lost = ChooseLeaders<kLanes, false>(job, job.to.rows, job.to.positions, lost, Mix64(salt) | 1);
  }

  // A leader has its row's number of terms here, and later the number of its sum.
  uint32_t* const terms = job.slots;
  std::fill_n(terms, count + kLanes, 0);
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) ++terms[job.leaders[i]];

  // The ids that go to a sum move up where they are, with their leaders for rows.
  Grouped found{};
  int64_t summed = 0;
  const V single = V{} + (job.sums_all ? UINT32_MAX : 1);
  for (int64_t i = 0; i < count; i += kLanes) {
    const V own_terms = LoadAs<V>(terms + i), rows = LoadAs<V>(job.ids.rows + i);
    const V positions = LoadAs<V>(job.ids.positions + i), leaders = LoadAs<V>(job.leaders + i);
    const auto is_single = L::Equal(own_terms, single);
    const auto is_summed = L::Within(count - i) & ~is_single;
    const auto leads_sum = is_summed & ~L::Equal(own_terms, V{});
    L::Compress(is_single, rows, job.to.rows + found.singles);
    L::Compress(is_single, positions, job.to.positions + found.singles);
    L::Compress(is_summed, leaders, job.ids.rows + summed);
    L::Compress(is_summed, positions, job.ids.positions + summed);
    L::Compress(leads_sum, rows, job.summed_rows + found.sums);
    L::Compress(leads_sum, own_terms, job.leaders + found.sums);
    Store(terms + i, L::Number(leads_sum, found.sums));
    found.singles += L::Count(is_single);
    summed += L::Count(is_summed);
    found.sums += L::Count(leads_sum);
  }
  uint32_t* const sums = job.to.rows + found.singles;
#pragma GCC unroll 8
  for (int64_t i = 0; i < summed; ++i) sums[i] = terms[job.ids.rows[i]];
  std::copy_n(job.ids.positions, summed, job.to.positions + found.singles);
  return found;
}

}  // namespace
}  // namespace mxrec
