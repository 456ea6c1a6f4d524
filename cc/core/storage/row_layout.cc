#include "cc/core/storage/row_layout.h"

namespace mxrec {

RowLayout::RowLayout(int dim, const Optimizer& optimizer) : dim_(dim) {
  const auto lay_out = [&](const auto& rule) {
    vector_floats_ = rule.kVectors * dim;
    scalars_ = rule.kScalars;
    for (int slot = 0; slot < rule.kVectors + rule.kScalars; ++slot) {
      initial_state_.insert(initial_state_.end(), slot < rule.kVectors ? dim : 1,
                            rule.Initial(slot));
    }
  };
  std::visit(lay_out, optimizer);
}

}  // namespace mxrec
