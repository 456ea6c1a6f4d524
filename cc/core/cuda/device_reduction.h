#pragma once

#include "cc/core/cuda/scratch.h"
#include "cc/core/pooling/pool.h"

namespace mxrec::gpu {

// A Reduction as the kernels need it. Of the arrays that it is given, only the bags' offsets are in
// host memory.
class DeviceReduction {
 public:
  DeviceReduction(Scratch& scratch, const Reduction<float>& reduction);

  const Reduction<float>& uploaded() const { return uploaded_; }
  // Null in the modes that divide by nothing. `rows` may be null if no id is left out.
  const float* Divisors(const Row* rows) const;

  // Writes all outputs but their rows. See forward_kernels.h for what a source is.
  template <class Source>
  void Pool(const Source& source, int dim, const Row* rows,
            const PoolOutputs<float>& outputs) const {
    const int64_t stride = outputs.stride != 0 ? outputs.stride : dim;
    if (uploaded_.bags.one_id_each() && uploaded_.weights == nullptr && !outputs.winners) {
      Gather(source, {dim, nullptr, outputs.out, stride, nullptr});
    } else {
      Reduce(source, {dim, Divisors(rows), outputs.out, stride, outputs.winners});
    }
    if (outputs.gathered != nullptr) Gather(source, {dim, nullptr, outputs.gathered, dim, nullptr});
  }

 private:
  template <class Source, class Launch>
  static void WithLanes(const Source& source, const Pooled& to, const Launch& launch) {
    using T = typename Source::Element;
    const bool full = source.HoldsFullPacks() && to.stride % kFullPack<float> == 0 &&
                      HoldsFullPacks<T>(to.dim, to.out, to.winners);
    ByLanes<T>(full, launch);
  }

  template <class Source>
  void Gather(const Source& source, const Pooled& to) const {
    WithLanes(source, to, [&](auto lanes) {
      scratch_.device().Launch(GatherRows<Source, lanes>{source, uploaded_.bags.ids(), to});
    });
  }

  template <class Source>
  void Reduce(const Source& source, const Pooled& to) const {
    if (pieces_.firsts == nullptr) return ReduceEach(source, uploaded_.bags, to);
    const int64_t size = pieces_.bags.count() * to.dim;
    const Pooled parts{to.dim, nullptr, scratch_.Allocate<float>(size), to.dim,
                       scratch_.Allocate<int32_t>(uploaded_.mode == Mode::kMax ? size : 0)};
    ReduceEach(source, pieces_.bags, parts);
    scratch_.device().Launch(
        JoinPieces{uploaded_.bags.count(), pieces_.firsts, parts.out, parts.winners, to});
  }

  template <class Source>
  void ReduceEach(const Source& source, const Bags& bags, const Pooled& to) const {
    WithLanes(source, to, [&](auto lanes) {
      Device& device = scratch_.device();
      uploaded_.mode == Mode::kMax
          ? device.Launch(PoolRows<Source, lanes, true>{source, bags, nullptr, to})
          : device.Launch(PoolRows<Source, lanes, false>{source, bags, uploaded_.weights, to});
    });
  }

  Scratch& scratch_;
  Reduction<float> uploaded_;
  Pieces pieces_;
};

}  // namespace mxrec::gpu
