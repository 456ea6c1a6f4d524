#pragma once

#include <functional>

namespace mxrec {

// Refers to a callable that outlives it. Unlike a copy of the callable, it needs no allocation.
template <class Signature>
struct FunctionRef : std::function<Signature> {
  template <class Callable>
  FunctionRef(const Callable& callable) : std::function<Signature>(std::cref(callable)) {}
};

}  // namespace mxrec
