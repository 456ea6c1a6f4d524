// Wide vectors are passed only between inlined functions, where no calling convention applies.
#pragma GCC diagnostic ignored "-Wpsabi"

#include "cc/core/testing/every_way.h"

#include "cc/core/testing/checks.h"
#include "cc/core/testing/thread_pool.h"

#ifndef __SANITIZE_THREAD__
#include "cc/core/kernels/kernels_inl.h"
#endif

namespace mxrec::testing {

#ifdef __SANITIZE_THREAD__

Numbers EveryWay(const std::function<Numbers(const Workers&)>& compute) {
  static ThreadPool four_helpers(4);
  return compute(four_helpers.workers());
}

#else

namespace {

// The code paths of AVX-512, in instructions that any processor runs.
constexpr Kernels kWideKernels = MakeKernels<64>("64-byte vectors on the baseline");

}  // namespace

Numbers EveryWay(const std::function<Numbers(const Workers&)>& compute) {
  static ThreadPool one_helper(1), four_helpers(4);
  std::vector<const Kernels*> sets = SupportedKernels();
  ForceKernels(*sets.front());
  const Numbers first = compute(Workers());
  {
    SCOPED_TRACE("two threads");
    EXPECT_TRUE(SameBits(compute(one_helper.workers()), first));
  }
  // Backwards, so that the fastest set is the one left in use.
  sets.push_back(&kWideKernels);
  for (auto set = sets.rbegin(); set != sets.rend(); ++set) {
    SCOPED_TRACE(Text((*set)->name, ", five threads"));
    ForceKernels(**set);
    EXPECT_TRUE(SameBits(compute(four_helpers.workers()), first));
  }
  return first;
}

#endif

}  // namespace mxrec::testing
