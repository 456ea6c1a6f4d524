#include "cc/core/cuda/device_bags.h"

#include <vector>

namespace mxrec::gpu {

Bags DeviceBags::Upload(const Bags& bags) {
  return bags.WithOffsetsFrom([&](const int64_t* offsets, int64_t count) {
    int64_t* const copy = device_->Allocate<int64_t>(count);
    if (count > 0) device_->Upload(copy, offsets, count * sizeof(int64_t));
    return copy;
  });
}

Reduction<float> DeviceBags::Upload(Reduction<float> reduction) {
  reduction.bags = Upload(reduction.bags);
  return reduction;
}

template <class T>
T* DeviceBags::Zeroed() {
  T* const value = device_->Allocate<T>(1);
  device_->Zero(value, sizeof(T));
  return value;
}

template <class T>
T DeviceBags::Read(const T* value) {
  T copy;
  device_->Download(&copy, value, sizeof(T));
  return copy;
}

template <class Index>
const Row* DeviceBags::Resolve(const Index* indices, int64_t ids, int64_t row_count,
                               int64_t padding, Row* rows) {
  if (rows == nullptr) rows = device_->Allocate<Row>(ids);
  int32_t* const outside = Zeroed<int32_t>();
  device_->Launch(ResolveIndices<Index>{indices, ids, row_count, padding, rows, outside});
  if (Read(outside) == 0) return rows;
  std::vector<Index> copy(ids);
  device_->Download(copy.data(), indices, ids * sizeof(Index));
  FailOutside(copy.data(), ids, row_count);
}

template const Row* DeviceBags::Resolve(const int32_t*, int64_t, int64_t, int64_t, Row*);
template const Row* DeviceBags::Resolve(const int64_t*, int64_t, int64_t, int64_t, Row*);

const float* DeviceBags::Divisors(const Reduction<float>& reduction, const Row* rows) {
  if (reduction.mode != Mode::kMean && reduction.mode != Mode::kSqrtn) return nullptr;
  float* const divisors = device_->Allocate<float>(reduction.bags.count());
  device_->Launch(FindDivisors{reduction, rows, divisors});
  return divisors;
}

template <bool kMax, class T>
void DeviceBags::LaunchPool(const PoolArrays<T>& arrays) {
  if (HoldsFullPacks<T>(arrays.dim, arrays.matrix, arrays.out, arrays.winners)) {
    device_->Launch(PoolRows<T, kFullPack<T>, kMax>{arrays});
  } else {
    device_->Launch(PoolRows<T, 1, kMax>{arrays});
  }
}

template <class T>
void DeviceBags::Pool(const Matrix<T>& matrix, const Row* rows, bool padded,
                      const Reduction<float>& reduction, const PoolOutputs<float>& outputs) {
  const float* const divisors = Divisors(reduction, padded ? rows : nullptr);
  const PoolArrays<T> arrays{matrix.values,     matrix.dim, reduction.bags, rows,
                             reduction.weights, divisors,   outputs.out,    outputs.winners};
  if (reduction.mode == Mode::kMax) {
    LaunchPool<true>(arrays);
  } else {
    LaunchPool<false>(arrays);
  }
  if (outputs.gathered == nullptr) return;
  // Copies the rows out by pooling again, with each id in a bag of its own.
  LaunchPool<false, T>({matrix.values, matrix.dim, Bags::OfWidth(reduction.bags.ids(), 1), rows,
                        nullptr, nullptr, outputs.gathered, nullptr});
}

template void DeviceBags::Pool(const Matrix<float>&, const Row*, bool, const Reduction<float>&,
                               const PoolOutputs<float>&);
template void DeviceBags::Pool(const Matrix<Half>&, const Row*, bool, const Reduction<float>&,
                               const PoolOutputs<float>&);
template void DeviceBags::Pool(const Matrix<BFloat16>&, const Row*, bool, const Reduction<float>&,
                               const PoolOutputs<float>&);

void DeviceBags::DescribeBags(const Bags& bags, const Row* rows, const int32_t* winners, int dim,
                              int64_t* bag_of_id, int64_t* bag_sizes, int64_t* winning_rows) {
  const int64_t winner_count = winners != nullptr ? bags.count() * dim : 0;
  device_->Launch(
      Describe{Upload(bags), rows, winners, winner_count, bag_of_id, bag_sizes, winning_rows});
}

struct DeviceBags::SortedTerms {
  Census census;
  Row* keys;
  Term* terms;
  int32_t* run_of_term;
  int32_t* starts;
  float* shares;
};

DeviceBags::SortedTerms DeviceBags::SortTerms(const Reduction<float>& reduction, const Row* rows,
                                              Row row_count) {
  const int64_t ids = reduction.bags.ids();
  if (ids == 0) return {};
  const float* const divisors = Divisors(reduction, rows);
  Census* const census = Zeroed<Census>();
  Row* const keys = device_->Allocate<Row>(ids);
  Term* const terms = device_->Allocate<Term>(ids);
  SortedTerms sorted{};
  if (divisors != nullptr || reduction.weights != nullptr)
    sorted.shares = device_->Allocate<float>(ids);
  device_->Launch(
      ListTerms{reduction, rows, row_count, divisors, keys, terms, sorted.shares, census});

  sorted.keys = device_->Allocate<Row>(ids);
  sorted.terms = device_->Allocate<Term>(ids);
  const int bits = 32 - __builtin_clz(row_count | 1);
  device_->Sort(keys, sorted.keys, terms, sorted.terms, ids, bits);

  sorted.run_of_term = device_->Allocate<int32_t>(ids);
  sorted.starts = device_->Allocate<int32_t>(ids + 1);
  device_->Launch(MarkRuns{sorted.keys, ids, sorted.run_of_term});
  device_->RunningSum(sorted.run_of_term, ids);
  device_->Launch(FindRuns{sorted.keys, sorted.run_of_term, ids, row_count, sorted.starts, census});
  sorted.census = Read(census);
  if (sorted.census.stray != 0) FailStrayRow(row_count);
  return sorted;
}

template <int kLanes>
void DeviceBags::SumRuns(const RunSums& sums, const TermSources& sources) {
  if (sources.winners != nullptr) {
    device_->Launch(SumTiles<kLanes, true>{sums, sources});
  } else {
    device_->Launch(SumTiles<kLanes, false>{sums, sources});
  }
  for (int64_t stride = 1; stride < Tiles(sums.terms); stride *= kFanIn) {
    device_->Launch(AddCarries<kLanes>{sums, stride});
  }
}

void DeviceBags::MatrixGradient(const BagGradient<float>& gradient, int64_t rows, int dim,
                                bool by_frequency,
                                const std::function<RowSlices<float>(int64_t)>& allocate) {
  CheckRowCount(rows);
  const SortedTerms sorted = SortTerms(Upload(gradient.reduction), gradient.rows, rows);
  const int64_t runs = sorted.census.runs, terms = sorted.census.terms;
  const RowSlices<float> out = allocate(runs);
  float* const carries = device_->Allocate<float>(Tiles(terms) * dim);
  const RunSums sums{sorted.run_of_term, sorted.starts, terms, dim, out.values, carries};
  const TermSources sources{sorted.terms, sorted.shares, gradient.upstream, gradient.winners,
                            gradient.scale};
  if (HoldsFullPacks<float>(dim, gradient.upstream, gradient.winners, out.values)) {
    SumRuns<kFullPack<float>>(sums, sources);
  } else {
    SumRuns<1>(sums, sources);
  }
  if (by_frequency) device_->Launch(DivideByFrequency{sums, runs});
  device_->Launch(NameRuns{sorted.keys, sorted.starts, runs, out.rows});
}

void DeviceBags::WeightsGradient(const BagGradient<float>& gradient, const float* gathered, int dim,
                                 float* out) {
  const Reduction<float> reduction = Upload(gradient.reduction);
  const Bags& bags = reduction.bags;
  float* const parts = device_->Allocate<float>(bags.ids() * kDotParts);
  if (HoldsFullPacks<float>(dim, gradient.upstream, gathered)) {
    device_->Launch(PartialDots<kFullPack<float>>{bags, gradient.upstream, gathered, dim, parts});
  } else {
    device_->Launch(PartialDots<1>{bags, gradient.upstream, gathered, dim, parts});
  }
  device_->Launch(FinishWeightsGradient{reduction, gradient.rows, parts, out});
}

}  // namespace mxrec::gpu
