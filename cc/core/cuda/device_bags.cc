#include "cc/core/cuda/device_bags.h"

#include "cc/core/cuda/device_reduction.h"
#include "cc/core/cuda/sorted_terms.h"

namespace mxrec::gpu {

template <class T, class Index>
void DeviceBags::PoolMatrix(const Matrix<T>& matrix, const Index* indices, int64_t padding,
                            const Reduction<float>& reduction, const PoolOutputs<float>& outputs) {
  CheckRowCount(matrix.rows);
  Scratch scratch(*device_);
  const int64_t ids = reduction.bags.ids();
  Row* const rows = outputs.rows != nullptr ? outputs.rows : scratch.Allocate<Row>(ids);
  int32_t* const outside = scratch.Filled<int32_t>(1, 0);
  device_->Launch(ResolveIndices<Index>{indices, ids, matrix.rows, padding, rows, outside});
  const auto pool = [&] {
    if (matrix.rows == 0 && ids > 0) return;
    DeviceReduction(scratch, reduction)
        .Pool(MatrixSource<T>{matrix.values, matrix.dim, rows}, matrix.dim,
              padding >= 0 ? rows : nullptr, outputs);
  };
  if (device_->ReadOne(outside, pool) == 0) return;
  FailOutside(device_->Read(indices, ids).data(), ids, matrix.rows);
}

#define MXREC_POOL(T, Index)                                                    \
  template void DeviceBags::PoolMatrix(const Matrix<T>&, const Index*, int64_t, \
                                       const Reduction<float>&, const PoolOutputs<float>&)
MXREC_POOL(float, int32_t);
MXREC_POOL(float, int64_t);
MXREC_POOL(Half, int32_t);
MXREC_POOL(Half, int64_t);
MXREC_POOL(BFloat16, int32_t);
MXREC_POOL(BFloat16, int64_t);

void DeviceBags::DescribeBags(const Bags& bags, const Row* rows, const int32_t* winners, int dim,
                              int64_t* bag_of_id, int64_t* bag_sizes, int64_t* winning_rows) {
  Scratch scratch(*device_);
  const int64_t winner_count = winners != nullptr ? bags.count() * dim : 0;
  device_->Launch(Describe{scratch.Upload(bags), rows, winners, winner_count, bag_of_id, bag_sizes,
                           winning_rows});
}

void DeviceBags::MatrixGradient(const BagGradient<float>& gradient, int64_t rows, int dim,
                                bool by_frequency,
                                const std::function<RowSlices<float>(int64_t)>& allocate) {
  CheckRowCount(rows);
  Scratch scratch(*device_);
  const SortedTerms sorted = SortTerms(scratch, {gradient}, dim, rows);
  const RowSlices<float> out = allocate(sorted.sums.run_count);
  if (sorted.sums.run_count == 0) return;
  ByLanes(sorted.full_packs && HoldsFullPacks<float>(dim, out.values), [&](auto lanes) {
    device_->Launch(WriteSums<lanes>{sorted.sums, by_frequency, out.values});
  });
  device_->Launch(NameRuns{sorted.sums, out.rows});
}

void DeviceBags::WeightsGradient(const BagGradient<float>& gradient, const float* gathered, int dim,
                                 float* out) {
  Scratch scratch(*device_);
  Reduction<float> reduction = gradient.reduction;
  reduction.bags = scratch.Upload(reduction.bags);
  const bool divided = reduction.mode != Mode::kSum;
  float* const dots = divided ? scratch.Allocate<float>(reduction.bags.ids()) : out;
  ByLanes(HoldsFullPacks<float>(dim, gradient.upstream, gathered), [&](auto lanes) {
    device_->Launch(
        FindDots<lanes>{reduction.bags, gradient.rows, gradient.upstream, gathered, dim, dots});
  });
  if (divided) device_->Launch(FinishWeightsGradient{reduction, gradient.rows, dots, out});
}

}  // namespace mxrec::gpu
