#pragma once

#include <functional>

#include "cc/core/base/workers.h"
#include "cc/core/testing/numbers.h"

namespace mxrec::testing {

// Runs `compute` under every instruction set, on one thread and on several. Checks that all give
// the same bits, and returns them. ThreadSanitizer gets only one run on several threads, since
// every set divides the work alike.
Numbers EveryWay(const std::function<Numbers(const Workers&)>& compute);

}  // namespace mxrec::testing
