#pragma once

#include "cc/core/optimizers/optimizers.h"

namespace mxrec {

// Keras's constraints, for the values of a row that has just been updated. MaxNorm and UnitNorm
// are cases of MinMaxNorm.
struct Constraint {
  static Constraint From(const Hyperparameters& h) {
    const auto get = [&](const char* name) -> float { return h.Or(name, 0); };
    return {get("non_negative") != 0, get("bounds_norm") != 0, get("min_norm"),
            get("max_norm"),          get("norm_rate"),        get("norm_epsilon")};
  }

  [[gnu::always_inline]] bool any() const { return non_negative || bounds_norm; }

  void Apply(float* values, int dim) const;

  bool non_negative = false, bounds_norm = false;
  float min_norm = 0, max_norm = 0;
  float rate = 1;  // the share of the way to those bounds that a row goes
  float epsilon = 0;
};

}  // namespace mxrec
