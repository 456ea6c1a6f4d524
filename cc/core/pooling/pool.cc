#include "cc/core/pooling/pool.h"

#include <algorithm>

#include "cc/core/base/prefetch.h"
#include "cc/core/kernels/kernels.h"

namespace mxrec {
namespace {

// One task: a run of bags, resolved and then reduced while its addresses are still in cache.
template <class T>
class PoolTask {
  using A = Accumulator<T>;

 public:
  PoolTask(const Reduction<A>& reduction, int dim, int64_t first_bag, int64_t end_bag)
      : reduction_(reduction),
        dim_(dim),
        first_bag_(first_bag),
        bags_(end_bag - first_bag),
        begin_(reduction.bags.Start(first_bag)),
        size_(reduction.bags.Start(end_bag) - begin_),
        addresses_(Uninitialized<const T*>(size_ + kMostPoolAhead)),
        splits_(Uninitialized<int32_t>(bags_ + 1)) {}

  void Run(const Resolver<T>& resolve, const PoolOutputs<A>& outputs) {
    const Buffer<Row> own_rows = Uninitialized<Row>(outputs.rows != nullptr ? 0 : size_);
    Row* const rows = outputs.rows != nullptr ? outputs.rows + begin_ : own_rows.get();
    Resolving<T> range{begin_, size_, addresses_.get(), rows};
    const bool gaps = resolve(range);
    if (dim_ == 0) return;
    const int64_t stride = outputs.stride != 0 ? outputs.stride : dim_;
    A* const out = outputs.out + first_bag_ * stride;
    if constexpr (std::is_same_v<A, float>) {
      if (reduction_.bags.one_id_each() && !gaps && reduction_.weights == nullptr &&
          outputs.winners == nullptr && outputs.gathered == nullptr) {
        StartPrefetching(size_);
        const auto gather = std::get<GatherKernel<T>>(ActiveKernels().gather);
        return gather(addresses_.get(), size_, dim_, out, stride);
      }
    }

    for (int64_t b = 0; b <= bags_; ++b) {
      splits_[b] = reduction_.bags.Start(first_bag_ + b) - begin_;
    }
    const Buffer<A> divisors = Divisors(gaps ? rows : nullptr);
    weights_ = reduction_.weights != nullptr ? reduction_.weights + begin_ : nullptr;
    if (gaps) CloseGaps();

    StartPrefetching(splits_[bags_]);

    int32_t* const winners = outputs.winners ? outputs.winners + first_bag_ * dim_ : nullptr;
    const PoolJob<T> job{addresses_.get(),
                         splits_.get(),
                         static_cast<int32_t>(bags_),
                         dim_,
                         reduction_.mode == Mode::kMax,
                         weights_,
                         divisors.get(),
                         out,
                         stride,
                         winners};
    job.max || splits_[bags_] <= kLongSum ? kernel_(job) : SumEachBag(job);
    for (int64_t i = 0; winners != nullptr && i < bags_ * dim_; ++i) {
      if (winners[i] >= 0) winners[i] = begin_ + (gaps ? positions_[winners[i]] : winners[i]);
    }
    if (outputs.gathered != nullptr) Gather(gaps, outputs.gathered);
  }

 private:
  void StartPrefetching(int64_t kept) {
    std::fill_n(&addresses_[kept], kMostPoolAhead, kept > 0 ? addresses_[kept - 1] : nullptr);
    const int ahead = PoolAhead(dim_ * sizeof(T), ActiveKernels().row_cache);
    for (int i = 0; i < std::min<int64_t>(ahead, kept); ++i) PrefetchLine(addresses_[i]);
  }

  // For a task that may have a long bag. See long_sums.h.
  void SumEachBag(PoolJob<T> job) const {
    job.bags = 1;
    for (int64_t b = 0; b < bags_; ++b, ++job.splits, job.out += job.stride) {
      job.splits[1] - job.splits[0] > kLongSum ? SumLongBag(job) : kernel_(job);
      if (job.divisors != nullptr) ++job.divisors;
    }
  }

  void SumLongBag(const PoolJob<T>& bag) const {
    std::vector<double> total(dim_, -0.0);
    for (int32_t block[] = {0, bag.splits[0]}; block[1] < bag.splits[1];) {
      block[0] = block[1];
      block[1] += std::min(kSumBlock, bag.splits[1] - block[0]);
      kernel_({bag.rows, block, 1, dim_, false, bag.weights, nullptr, bag.out, dim_, nullptr});
      for (int d = 0; d < dim_; ++d) total[d] += bag.out[d];
    }
    const double divisor = bag.divisors != nullptr ? *bag.divisors : 1;
    for (int d = 0; d < dim_; ++d) bag.out[d] = divisor == 0 ? 0 : total[d] / divisor;
  }

  Buffer<A> Divisors(const Row* rows) const {
    if (reduction_.mode != Mode::kMean && reduction_.mode != Mode::kSqrtn) return nullptr;
    Buffer<A> divisors = Uninitialized<A>(bags_);
    for (int64_t b = 0; b < bags_; ++b) {
      divisors[b] = reduction_.Divisor(first_bag_ + b, rows ? rows + splits_[b] : nullptr);
    }
    return divisors;
  }

  // Squeezes out the null addresses, without a branch, so that the kernel needs none either.
  void CloseGaps() {
    positions_ = Uninitialized<int32_t>(size_);
    int32_t kept = 0;
    for (int64_t b = 1, i = 0; b <= bags_; ++b) {
      for (const int64_t end = splits_[b]; i < end; ++i) {
        const T* const address = addresses_[i];
        addresses_[kept] = address;
        positions_[kept] = i;
        kept += address != nullptr;
      }
      splits_[b] = kept;
    }
    if (weights_ == nullptr) return;
    kept_weights_ = Uninitialized<A>(kept);
    for (int32_t i = 0; i < kept; ++i) kept_weights_[i] = weights_[positions_[i]];
    weights_ = kept_weights_.get();
  }

  // Copies the rows out by pooling again, with each id in a bag of its own.
  void Gather(bool gaps, A* gathered) const {
    const Buffer<int32_t> splits = Uninitialized<int32_t>(size_ + 1);
    splits[0] = 0;
    for (int32_t i = 0, kept = 0; i < size_; ++i) {
      kept += !gaps || (kept < splits_[bags_] && positions_[kept] == i);
      splits[i + 1] = kept;
    }
    kernel_({addresses_.get(), splits.get(), static_cast<int32_t>(size_), dim_, false, nullptr,
             nullptr, gathered + begin_ * dim_, dim_, nullptr});
  }

  const PoolKernel<T> kernel_ = std::get<PoolKernel<T>>(ActiveKernels().pool);
  const Reduction<A>& reduction_;
  const int dim_;
  const int64_t first_bag_, bags_, begin_, size_;
  const Buffer<const T*> addresses_;
  const Buffer<int32_t> splits_;
  Buffer<int32_t> positions_;
  Buffer<A> kept_weights_;
  const A* weights_ = nullptr;
};

}  // namespace

template <class T>
void Pool(const Reduction<Accumulator<T>>& reduction, int dim, const Resolver<T>& resolve,
          const PoolOutputs<Accumulator<T>>& outputs, const Workers& workers) {
  const int64_t grain = workers.Grain(reduction.bags.ids(), RowsPerTask(dim));
  workers.For(reduction.bags.Parts(grain), [&](int64_t part) {
    const auto [first, end] = reduction.bags.Part(part, grain);
    if (first < end) PoolTask<T>(reduction, dim, first, end).Run(resolve, outputs);
  });
}

template void Pool(const Reduction<float>&, int, const Resolver<float>&, const PoolOutputs<float>&,
                   const Workers&);
template void Pool(const Reduction<double>&, int, const Resolver<double>&,
                   const PoolOutputs<double>&, const Workers&);
template void Pool(const Reduction<float>&, int, const Resolver<Half>&, const PoolOutputs<float>&,
                   const Workers&);
template void Pool(const Reduction<float>&, int, const Resolver<BFloat16>&,
                   const PoolOutputs<float>&, const Workers&);

}  // namespace mxrec
