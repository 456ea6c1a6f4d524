#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "cc/core/kernels/kernels.h"
#include "cc/core/optimizers/optimizers.h"
#include "cc/core/storage/row_memory.h"

namespace mxrec {

// Says what a stored row contains, and where. The update kernel (update_inl.h) assumes the same.
//
// A row's floats are its values and then its rule's state vectors. Half-width (16-bit) values lie
// two to a float. The rule's scalars are stored apart. Outside the table, *state* means
// state_width() floats: the vectors, and then the scalars.
class RowLayout {
 public:
  RowLayout(int dim, const Optimizer& optimizer, RowType type = RowType::kFloat32);

  bool half_width() const { return type_ != RowType::kFloat32; }
  int floats() const { return value_floats_ + vector_floats_; }
  int scalars() const { return scalars_; }
  int state_width() const { return vector_floats_ + scalars_; }
  const float* initial_state() const { return initial_state_.data(); }

  // Returns the first finite value of these rows that would become infinite when stored.
  std::optional<float> FindTooLarge(const float* values, int64_t rows) const;

  // Each takes the address of a row's values, in a frame, a record or anywhere else. 16-bit values
  // are rounded to the nearest.
  void WriteValues(const float* values, void* stored) const {
    if (!half_width()) return CopyValues(values, stored);
    ActiveKernels().round_to_16_bits(type_, values, dim_, static_cast<uint16_t*>(stored));
  }
  void ReadValues(const void* stored, float* values) const {
    if (!half_width()) return CopyValues(stored, values);
    ActiveKernels().widen(type_, static_cast<const uint16_t*>(stored), dim_, values);
  }
  void CopyValues(const void* stored, void* to) const {
    std::memcpy(to, stored, dim_ * (half_width() ? sizeof(uint16_t) : sizeof(float)));
  }

  void WriteState(const float* state, RowView<float> row) const {
    std::copy_n(state, vector_floats_, row.floats + value_floats_);
    std::copy_n(state + vector_floats_, scalars_, row.scalars);
  }
  void ReadState(RowView<const float> row, float* state) const {
    std::copy_n(row.floats + value_floats_, vector_floats_, state);
    std::copy_n(row.scalars, scalars_, state + vector_floats_);
  }

 private:
  RowType type_;
  int dim_, value_floats_, vector_floats_, scalars_;
  std::vector<float> initial_state_;
};

}  // namespace mxrec
