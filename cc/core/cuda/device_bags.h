#pragma once

#include "cc/core/cuda/device.h"
#include "cc/core/pooling/matrix_bag.h"

namespace mxrec::gpu {

// The functions of matrix_bag.h and pool_gradient.h on a GPU, with the same results and errors.
//
// Every array is in device memory, but for the bags' offsets, which were checked on the host. A
// method may return before its work is done. Scratch memory is held until this object dies:
//
//   DeviceBags(OpenDevice(stream, allocate)).PoolMatrix(matrix, indices, -1, reduction, outputs);
class DeviceBags {
 public:
  explicit DeviceBags(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  // T is float, Half or BFloat16. It waits for the check of the indices, and reads no row unless
  // all pass.
  template <class T, class Index>
  void PoolMatrix(const Matrix<T>& matrix, const Index* indices, int64_t padding,
                  const Reduction<float>& reduction, const PoolOutputs<float>& outputs) {
    CheckRowCount(matrix.rows);
    const Reduction<float> uploaded = Upload(reduction);
    const Row* const rows =
        Resolve(indices, reduction.bags.ids(), matrix.rows, padding, outputs.rows);
    Pool(matrix, rows, padding >= 0, uploaded, outputs);
  }

  // The rows come in rising order. It waits to learn how many there are.
  void MatrixGradient(const BagGradient<float>& gradient, int64_t rows, int dim, bool by_frequency,
                      const std::function<RowSlices<float>(int64_t)>& allocate);

  void WeightsGradient(const BagGradient<float>& gradient, const float* gathered, int dim,
                       float* out);

  void DescribeBags(const Bags& bags, const Row* rows, const int32_t* winners, int dim,
                    int64_t* bag_of_id, int64_t* bag_sizes, int64_t* winning_rows);

 private:
  struct SortedTerms;

  Bags Upload(const Bags& bags);
  Reduction<float> Upload(Reduction<float> reduction);
  template <class T>
  T* Zeroed();
  template <class T>
  T Read(const T* value);

  // Writes to `rows`, or to scratch if that is null.
  template <class Index>
  const Row* Resolve(const Index* indices, int64_t ids, int64_t row_count, int64_t padding,
                     Row* rows);
  // Null in the modes that divide by nothing.
  const float* Divisors(const Reduction<float>& reduction, const Row* rows);
  template <class T>
  void Pool(const Matrix<T>& matrix, const Row* rows, bool padded,
            const Reduction<float>& reduction, const PoolOutputs<float>& outputs);
  template <bool kMax, class T>
  void LaunchPool(const PoolArrays<T>& arrays);

  SortedTerms SortTerms(const Reduction<float>& reduction, const Row* rows, Row row_count);
  template <int kLanes>
  void SumRuns(const RunSums& sums, const TermSources& sources);

  const std::unique_ptr<Device> device_;
};

}  // namespace mxrec::gpu
