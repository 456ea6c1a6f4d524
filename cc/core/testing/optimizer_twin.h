// Keras's update rules for one row: scalar, and in double.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cc/core/testing/numbers.h"

namespace mxrec::testing {

// `state` is laid out as Table::Export writes it.
struct RowTwin {
  Numbers values, state;
};

struct OptimizerTwin {
  Numbers InitialState(int dim) const;
  // `step` counts from 1.
  void Update(const Numbers& gradient, double rate, int64_t step, RowTwin& row) const;

  std::string name;
  std::map<std::string, double> settings = {};
  double weight_decay = 0;
};

// Every rule, under one or more settings. The tests of rules and of steps run them all.
const std::vector<OptimizerTwin>& EveryOptimizer();

}  // namespace mxrec::testing
