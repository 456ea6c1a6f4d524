// Every kernel that a Device can launch.
//
// A kernel is a struct of arguments whose operator() is called once for each number below count():
// by one thread or, if it takes a Team, by team_size() threads together. Threads deal with each
// other only through team.h, or by raising a flag. So a loop on the CPU, in any order, is one of
// the things that a GPU might do, and no result depends on which.
#pragma once

#include <variant>

#include "cc/core/cuda/forward_kernels.h"
#include "cc/core/cuda/gradient_kernels.h"
#include "cc/core/cuda/lookup_kernels.h"
#include "cc/core/cuda/step_kernels.h"
#include "cc/core/cuda/store_kernels.h"
#include "cc/core/cuda/weights_kernels.h"

namespace mxrec::gpu {

template <class Kernel>
inline constexpr bool kWorksInTeams = std::is_invocable_v<const Kernel&, int64_t, Team>;

// Rows are read in full packs where their width and address allow it, else a value at a time.
template <class Rules, class... Sources>
struct KernelsFor;
template <class... Rules, class... Sources>
struct KernelsFor<std::variant<Rules...>, Sources...> {
  template <class Source>
  static constexpr int kFull = kFullPack<typename Source::Element>;

  using Any = std::variant<
      // forward_kernels.h
      ResolveIndices<int32_t>, ResolveIndices<int64_t>, FindTotals, FindDivisors,
      PoolRows<Sources, kFull<Sources>, false>..., PoolRows<Sources, kFull<Sources>, true>...,
      PoolRows<Sources, 1, false>..., PoolRows<Sources, 1, true>...,
      GatherRows<Sources, kFull<Sources>>..., GatherRows<Sources, 1>..., JoinPieces, Describe,
      // gradient_kernels.h and weights_kernels.h
      ListTerms, MarkRuns, FindRuns, SumBlocks<4>, SumBlocks<1>, WriteSums<4>, WriteSums<1>,
      NameRuns, FindDots<4>, FindDots<1>, FinishWeightsGradient,
      // store_kernels.h and lookup_kernels.h
      FindRows, ClaimKeys, MarkFirsts, NumberRows, InitializeRows, WriteRows, ReadRows, MoveRows,
      IndexRows, UnindexRows, ForgetChanges, ResolveKeys, WantRead,
      // step_kernels.h
      CheckFinite<4>, CheckFinite<1>, RefindRows, SquareRows<4>, SquareRows<1>, AddSquares,
      UpdateRows<Rules, 4>..., UpdateRows<Rules, 1>...>;
};

using AnyKernel = KernelsFor<Optimizer, MatrixSource<float>, MatrixSource<Half>,
                             MatrixSource<BFloat16>, TableSource>::Any;

}  // namespace mxrec::gpu
