// DeviceBags for ctypes, so that benchmarks/gpu can call it without TensorFlow.
#include <array>
#include <new>
#include <string>

#include "cc/core/cuda/device_bags.h"

namespace mxrec::gpu {

// Mirrored, field by field, in benchmarks/gpu/kernels.py. Arrays are as in DeviceBags.
struct Call {
  void* stream;
  void* (*allocate)(int64_t bytes);  // gives null on failure

  int64_t matrix_type;  // float, Half, BFloat16
  int64_t index_bytes;
  int64_t mode;
  int64_t row_count;
  int64_t dim;
  int64_t ids;
  int64_t bags;
  int64_t padding;
  int64_t by_frequency;

  const void* matrix;
  const void* indices;
  const int64_t* offsets;  // null for bags of one width
  const float* weights;
  const float* upstream;
  float* out;
  Row* rows;
  int32_t* winners;
  float* gathered;
  float* weights_gradient;
  int64_t* bag_of_id;
  int64_t* bag_sizes;
  int64_t* winning_rows;

  // Makes room for `count` slices of the gradient in the two fields after it. Gives 0 on failure.
  int64_t (*allocate_slices)(int64_t count);
  int64_t* slice_rows;
  float* slice_values;
};

namespace {

// Returns null, or the message of what was thrown.
template <class Work>
const char* Guarded(const Call& call, const Work& work) {
  static thread_local std::string message;
  try {
    const Bags bags = call.offsets != nullptr
                          ? Bags::FromOffsets(call.offsets, call.bags, call.ids, false)
                          : Bags::OfWidth(call.bags, call.bags > 0 ? call.ids / call.bags : 0);
    DeviceBags device(OpenDevice(call.stream, [&](int64_t bytes) {
      void* const memory = call.allocate(bytes);
      if (memory == nullptr) throw std::bad_alloc();
      return memory;
    }));
    work(device, Reduction<float>{bags, static_cast<Mode>(call.mode), call.weights});
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

template <class T>
void PoolAs(const Call& call, DeviceBags& device, const Reduction<float>& reduction) {
  const Matrix<T> matrix{static_cast<const T*>(call.matrix), call.row_count,
                         static_cast<int>(call.dim)};
  const PoolOutputs<float> outputs{call.out, call.rows, call.winners, call.gathered};
  if (call.index_bytes == sizeof(int32_t)) {
    device.PoolMatrix(matrix, static_cast<const int32_t*>(call.indices), call.padding, reduction,
                      outputs);
  } else {
    device.PoolMatrix(matrix, static_cast<const int64_t*>(call.indices), call.padding, reduction,
                      outputs);
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* mxrec_pool(const Call* call) {
  constexpr std::array kByType = {PoolAs<float>, PoolAs<Half>, PoolAs<BFloat16>};
  return Guarded(*call, [&](DeviceBags& device, const Reduction<float>& reduction) {
    kByType.at(call->matrix_type)(*call, device, reduction);
  });
}

const char* mxrec_matrix_gradient(const Call* call) {
  return Guarded(*call, [&](DeviceBags& device, const Reduction<float>& reduction) {
    device.MatrixGradient({reduction, call->rows, call->winners, call->upstream}, call->row_count,
                          call->dim, call->by_frequency, [&](int64_t count) {
                            if (call->allocate_slices(count) == 0) throw std::bad_alloc();
                            return RowSlices<float>{call->slice_rows, call->slice_values};
                          });
  });
}

const char* mxrec_weights_gradient(const Call* call) {
  return Guarded(*call, [&](DeviceBags& device, const Reduction<float>& reduction) {
    device.WeightsGradient({reduction, call->rows, call->winners, call->upstream}, call->gathered,
                           call->dim, call->weights_gradient);
  });
}

const char* mxrec_describe(const Call* call) {
  return Guarded(*call, [&](DeviceBags& device, const Reduction<float>& reduction) {
    device.DescribeBags(reduction.bags, call->rows, call->winners, call->dim, call->bag_of_id,
                        call->bag_sizes, call->winning_rows);
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace mxrec::gpu
