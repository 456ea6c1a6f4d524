#pragma once

#include "cc/core/cuda/device.h"
#include "cc/core/pooling/matrix_bag.h"

namespace mxrec::gpu {

// The functions of matrix_bag.h and pool_gradient.h on a GPU, with the same results and errors.
//
// Every array is in device memory, but for the bags' offsets, which were checked on the host. A
// method may return before its work is done.
class DeviceBags {
 public:
  explicit DeviceBags(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  // T is float, Half or BFloat16. It waits for the check of the indices, but not for the pooling.
  template <class T, class Index>
  void PoolMatrix(const Matrix<T>& matrix, const Index* indices, int64_t padding,
                  const Reduction<float>& reduction, const PoolOutputs<float>& outputs);

  // The rows come in rising order. It waits to learn how many there are.
  void MatrixGradient(const BagGradient<float>& gradient, int64_t rows, int dim, bool by_frequency,
                      const std::function<RowSlices<float>(int64_t)>& allocate);

  void WeightsGradient(const BagGradient<float>& gradient, const float* gathered, int dim,
                       float* out);

  void DescribeBags(const Bags& bags, const Row* rows, const int32_t* winners, int dim,
                    int64_t* bag_of_id, int64_t* bag_sizes, int64_t* winning_rows);

 private:
  const std::shared_ptr<Device> device_;
};

}  // namespace mxrec::gpu
