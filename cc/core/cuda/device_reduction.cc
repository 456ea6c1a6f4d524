#include "cc/core/cuda/device_reduction.h"

#include <vector>

#include "cc/core/kernels/long_sums.h"

namespace mxrec::gpu {

DeviceReduction::DeviceReduction(Scratch& scratch, const Reduction<float>& reduction)
    : scratch_(scratch), uploaded_(reduction) {
  const Bags& bags = reduction.bags;
  uploaded_.bags = scratch.Upload(bags);
  if (bags.LargestSize() <= kLongSum) return;
  std::vector<int64_t> starts;
  std::vector<int32_t> firsts{0};
  for (int64_t bag = 0; bag < bags.count(); ++bag) {
    const int64_t begin = bags.Start(bag), end = bags.Start(bag + 1);
    starts.push_back(begin);
    for (int64_t at = begin + kSumBlock; end - begin > kLongSum && at < end; at += kSumBlock) {
      starts.push_back(at);
    }
    firsts.push_back(CheckedIdCount(starts.size()));
  }
  pieces_ = {scratch.Upload(Bags::FromOffsets(starts.data(), starts.size(), bags.ids(), false)),
             scratch.Upload(firsts)};
}

const float* DeviceReduction::Divisors(const Row* rows) const {
  if (uploaded_.mode != Mode::kMean && uploaded_.mode != Mode::kSqrtn) return nullptr;
  double* const totals = scratch_.Allocate<double>(pieces_.bags.count());
  float* const divisors = scratch_.Allocate<float>(uploaded_.bags.count());
  Device& device = scratch_.device();
  device.Launch(FindTotals{{pieces_.bags, uploaded_.mode, uploaded_.weights}, rows, totals});
  device.Launch(FindDivisors{uploaded_, rows, pieces_.firsts, totals, divisors});
  return divisors;
}

}  // namespace mxrec::gpu
