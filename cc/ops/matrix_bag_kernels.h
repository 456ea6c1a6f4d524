// The kernels of the ops in matrix_bag_ops.cc, for any device.
//
// An Engine is made from the context, and has the core's PoolMatrix, MatrixGradient,
// WeightsGradient and DescribeBags as methods. Only it touches the tensors' values, but for the
// variable's handle, `offsets` and `weight_shape`: those must be in host memory. A is the type
// that sums are taken in.
#pragma once

#include <algorithm>
#include <vector>

#include "cc/core/pooling/matrix_bag.h"
#include "cc/ops/bag_call.h"
#include "cc/ops/huge_pages.h"

namespace mxrec {

inline int CheckedDim(int64_t dim) {
  if (dim > kMaxIds)
    FailInvalid("Rows have ", dim, " values, but at most ", kMaxIds, " can be read.");
  return dim;
}

inline int LastDim(const tf::Tensor& upstream) {
  if (upstream.dims() == 0) FailInvalid("The upstream gradient must not be a scalar.");
  return CheckedDim(upstream.dim_size(upstream.dims() - 1));
}

template <class Engine, class A>
class BagOp : public Kernel {
 public:
  explicit BagOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), call_(ctx), padding_idx_(Attr<std::vector<int64_t>>(ctx, "padding_idx")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    if (ctx->input_dtype(0) != tf::DT_RESOURCE) return RunOn(ctx, ctx->input(0));
    const auto variable = VariableAt(ctx, 0, "The variable's handle");
    const tf::tf_shared_lock lock(*variable->mu());
    const tf::Tensor& weight = *variable->tensor();
    if (ctx->device()->device_type() == tf::DEVICE_CPU && weight.dims() == 2 &&
        weight.NumElements() > 0) {
      const int64_t size = weight.TotalBytes(), row_bytes = size / weight.dim_size(0);
      NoteRandomReads(weight.data(), size, ctx->input(1).NumElements() * row_bytes, WorkersOf(ctx));
    }
    RunOn(ctx, weight);
  }

  void RunOn(tf::OpKernelContext* ctx, const tf::Tensor& weight) const {
    if (weight.dims() != 2 || !weight.IsInitialized()) {
      FailInvalid("weight must be a 2-D matrix, but has shape ", weight.shape().DebugString(), ".");
    }
    if constexpr (std::is_same_v<A, double>) {
      if (weight.dtype() == tf::DT_DOUBLE) return Reduce<double>(ctx, weight);
    } else {
      if (weight.dtype() == tf::DT_FLOAT) return Reduce<float>(ctx, weight);
      if (weight.dtype() == tf::DT_HALF) return Reduce<Half>(ctx, weight);
      if (weight.dtype() == tf::DT_BFLOAT16) return Reduce<BFloat16>(ctx, weight);
    }
    FailInvalid("A weight of type ", tf::DataTypeString(weight.dtype()), " cannot be summed in ",
                tf::DataTypeString(ctx->input_dtype(3)), ".");
  }

  template <class T>
  void Reduce(tf::OpKernelContext* ctx, const tf::Tensor& weight) const {
    const tf::Tensor& indices = ctx->input(1);
    const Matrix<T> matrix{Data<T>(weight), weight.dim_size(0), CheckedDim(weight.dim_size(1))};
    const int64_t padding = Padding(matrix.rows);
    const auto [bags, shape] = call_.Divide(indices, ctx->input(2));
    const Reduction<A> reduction = call_.Reduce<A>(bags, indices, ctx->input(3));
    const PoolOutputs<A> outputs = call_.Allocate<A>(ctx, indices, shape, matrix.dim);
    int64_t* const weight_shape = Output<int64_t>(ctx, 4, {2});
    weight_shape[0] = matrix.rows;
    weight_shape[1] = matrix.dim;
    if (indices.dtype() == tf::DT_INT32) {
      Engine(ctx).PoolMatrix(matrix, Data<int32_t>(indices), padding, reduction, outputs);
    } else {
      Engine(ctx).PoolMatrix(matrix, Data<int64_t>(indices), padding, reduction, outputs);
    }
  }

  int64_t Padding(int64_t rows) const {
    if (padding_idx_.empty()) return -1;
    const int64_t index = padding_idx_[0];
    if (index < -rows || index >= rows) {
      FailInvalid("padding_idx is ", index, ", but must be in [", -rows, ", ", rows, ").");
    }
    return index < 0 ? index + rows : index;
  }

  const ForwardCall call_;
  const std::vector<int64_t> padding_idx_;
};

template <class Engine, class A>
class BagGradientOp : public Kernel {
 public:
  explicit BagGradientOp(tf::OpKernelConstruction* ctx)
      : Kernel(ctx), call_(ctx), by_frequency_(Attr<bool>(ctx, "scale_grad_by_freq")) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const tf::Tensor inputs[] = {ctx->input(0), ctx->input(1), ctx->input(2), ctx->input(3),
                                 ctx->input(4)};
    RequireShape(ctx->input(5), {2}, "weight_shape");
    const int64_t rows = std::clamp<int64_t>(*Data<int64_t>(ctx->input(5)), 0, kMaxRows);
    const int dim = LastDim(inputs[0]);
    const std::function<RowSlices<A>(int64_t)> allocate = [&](int64_t count) {
      return RowSlices<A>{Output<int64_t>(ctx, 0, {count}), Output<A>(ctx, 1, {count, dim})};
    };
    Engine(ctx).MatrixGradient(call_.Gradient<A>(inputs, dim), rows, dim, by_frequency_, allocate);
  }

  const BagCall call_;
  const bool by_frequency_;
};

template <class Engine, class A>
class BagWeightsGradientOp : public Kernel {
 public:
  explicit BagWeightsGradientOp(tf::OpKernelConstruction* ctx) : Kernel(ctx), call_(ctx) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    if (!call_.weighted()) FailInvalid("An unweighted lookup has no gradient of weights.");
    const tf::Tensor inputs[] = {ctx->input(0), ctx->input(1), ctx->input(2), ctx->input(3), {}};
    const int dim = LastDim(inputs[0]);
    RequireShape(ctx->input(4), Shape(inputs[1].shape(), {dim}), "gathered");
    const BagGradient<A> gradient = call_.Gradient<A>(inputs, dim);
    Engine(ctx).WeightsGradient(gradient, Data<A>(ctx->input(4)), dim,
                                Output<A>(ctx, 0, inputs[1].shape()));
  }

  const BagCall call_;
};

template <class Engine>
class DescribeBagsOp : public Kernel {
 public:
  explicit DescribeBagsOp(tf::OpKernelConstruction* ctx) : Kernel(ctx), call_(ctx) {}

 private:
  void Run(tf::OpKernelContext* ctx) override {
    const tf::Tensor &rows = ctx->input(0), &winners = ctx->input(2);
    const Bags bags = call_.Divide(rows, ctx->input(1)).bags;
    RequireShape(ctx->input(3), {2}, "weight_shape");
    const int64_t dim = Data<int64_t>(ctx->input(3))[1];
    const tf::TensorShape maxima = Shape({}, {call_.is_max() ? bags.count() : 0, dim});
    if (call_.is_max()) RequireShape(winners, maxima, "winners");
    Engine(ctx).DescribeBags(
        bags, Data<Row>(rows), call_.is_max() ? Data<int32_t>(winners) : nullptr, CheckedDim(dim),
        Output<int64_t>(ctx, 0, {bags.ids()}), Output<int64_t>(ctx, 1, {bags.count()}),
        Output<int64_t>(ctx, 2, maxima));
  }

  const BagCall call_;
};

}  // namespace mxrec
