#pragma once

#include <algorithm>
#include <vector>

#include "cc/core/optimizers/optimizers.h"
#include "cc/core/storage/row_memory.h"

namespace mxrec {

// What a stored row holds, and where. The update kernel (update_inl.h) knows the same at compile
// time.
//
// A row's floats are its values and then its rule's state vectors; the rule's scalars lie apart.
// Outside the table, *state* is state_width() floats: the vectors, and then the scalars.
class RowLayout {
 public:
  RowLayout(int dim, const Optimizer& optimizer);

  int floats() const { return dim_ + vector_floats_; }
  int scalars() const { return scalars_; }
  int state_width() const { return vector_floats_ + scalars_; }
  const float* initial_state() const { return initial_state_.data(); }

  void WriteValues(const float* values, RowView<float> row) const {
    std::copy_n(values, dim_, row.floats);
  }
  void WriteState(const float* state, RowView<float> row) const {
    std::copy_n(state, vector_floats_, row.floats + dim_);
    std::copy_n(state + vector_floats_, scalars_, row.scalars);
  }
  void ReadValues(RowView<const float> row, float* values) const {
    std::copy_n(row.floats, dim_, values);
  }
  void ReadState(RowView<const float> row, float* state) const {
    std::copy_n(row.floats + dim_, vector_floats_, state);
    std::copy_n(row.scalars, scalars_, state + vector_floats_);
  }

 private:
  int dim_, vector_floats_, scalars_;
  std::vector<float> initial_state_;
};

}  // namespace mxrec
