// DeviceBags and DeviceTable for ctypes, so that benchmarks/gpu can call them without TensorFlow.
// All work goes to the default stream of the first GPU.
#include <array>
#include <new>
#include <string>

#include "cc/core/cuda/device_bags.h"
#include "cc/core/cuda/device_table.h"

namespace mxrec::gpu {

// Mirrored, field by field, in benchmarks/gpu/kernels.py. Arrays are as in DeviceBags.
struct Call {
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

  Table* table;  // takes the place of the matrix
  uint64_t index_version;
};

namespace {

const std::shared_ptr<Device>& TheDevice() {
  static const std::shared_ptr<Device> device = OpenDevice(0, nullptr, PoolAllocator(0, nullptr));
  return device;
}

// Returns null, or the message of what was thrown.
template <class Work>
const char* Guarded(const Call& call, const Work& work) {
  static thread_local std::string message;
  try {
    const Bags bags = call.offsets != nullptr
                          ? Bags::FromOffsets(call.offsets, call.bags, call.ids, false)
                          : Bags::OfWidth(call.bags, call.bags > 0 ? call.ids / call.bags : 0);
    work(Reduction<float>{bags, static_cast<Mode>(call.mode), call.weights});
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

template <class T>
void PoolAs(const Call& call, const Reduction<float>& reduction) {
  const Matrix<T> matrix{static_cast<const T*>(call.matrix), call.row_count,
                         static_cast<int>(call.dim)};
  const auto pool = [&](const auto* indices) {
    DeviceBags(TheDevice())
        .PoolMatrix(matrix, indices, call.padding, reduction,
                    {call.out, call.rows, call.winners, call.gathered});
  };
  call.index_bytes == sizeof(int32_t) ? pool(static_cast<const int32_t*>(call.indices))
                                      : pool(static_cast<const int64_t*>(call.indices));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* mxrec_pool(const Call* call) {
  constexpr std::array kByType = {PoolAs<float>, PoolAs<Half>, PoolAs<BFloat16>};
  return Guarded(*call, [&](const Reduction<float>& reduction) {
    kByType.at(call->matrix_type)(*call, reduction);
  });
}

const char* mxrec_matrix_gradient(const Call* call) {
  return Guarded(*call, [&](const Reduction<float>& reduction) {
    const auto allocate = [&](int64_t count) {
      if (call->allocate_slices(count) == 0) throw std::bad_alloc();
      return RowSlices<float>{call->slice_rows, call->slice_values};
    };
    DeviceBags(TheDevice())
        .MatrixGradient({reduction, call->rows, call->winners, call->upstream}, call->row_count,
                        call->dim, call->by_frequency, allocate);
  });
}

const char* mxrec_weights_gradient(const Call* call) {
  return Guarded(*call, [&](const Reduction<float>& reduction) {
    DeviceBags(TheDevice())
        .WeightsGradient({reduction, call->rows, call->winners, call->upstream}, call->gathered,
                         call->dim, call->weights_gradient);
  });
}

const char* mxrec_describe(const Call* call) {
  return Guarded(*call, [&](const Reduction<float>& reduction) {
    DeviceBags(TheDevice())
        .DescribeBags(reduction.bags, call->rows, call->winners, call->dim, call->bag_of_id,
                      call->bag_sizes, call->winning_rows);
  });
}

// Its rows start at zero, and it has Keras's Adagrad.
const char* mxrec_table_create(Call* call) {
  return Guarded(*call, [&](const Reduction<float>&) {
    TableOptions options;
    options.name = "benchmark";
    options.dim = call->dim;
    options.optimizer =
        Adagrad(Hyperparameters({{"initial_accumulator_value", 0.1}, {"epsilon", 1e-7}}));
    call->table = new DeviceTable(options, TheDevice());
  });
}

const char* mxrec_table_delete(Call* call) {
  delete call->table;
  return nullptr;
}

const char* mxrec_table_lookup(Call* call) {
  return Guarded(*call, [&](const Reduction<float>& reduction) {
    LookupRequest request{static_cast<const int64_t*>(call->indices), reduction};
    request.on_device = true;
    call->index_version = call->table->Lookup(request, {call->out, call->rows}, {});
  });
}

// All that parking a gradient and stepping at a rate of 0.1 do.
const char* mxrec_table_step(const Call* call) {
  return Guarded(*call, [&](const Reduction<float>& reduction) {
    std::vector<KeyGradient> gradients{{{reduction, call->rows, nullptr, call->upstream},
                                        static_cast<const int64_t*>(call->indices),
                                        call->index_version}};
    gradients[0].on_device = true;
    StepOutcome outcome = StepOutcome::kNotFinite;
    if (call->table->IsFinite(gradients[0])) {
      outcome = StepOutcome::kApplied;
      Table::ApplyAll({{call->table, &gradients, 0.1, true, &outcome}}, {});
    }
    if (outcome != StepOutcome::kApplied) FailInvalid("The step was skipped.");
  });
}
}  // extern "C"
#pragma GCC visibility pop

}  // namespace mxrec::gpu
