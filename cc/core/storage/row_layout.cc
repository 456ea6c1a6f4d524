#include "cc/core/storage/row_layout.h"

namespace mxrec {

RowLayout::RowLayout(int dim, const Optimizer& optimizer, RowType type)
    : type_(type), dim_(dim), value_floats_(FloatsOf(type, dim)) {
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

std::optional<float> RowLayout::FindTooLarge(const float* values, int64_t rows) const {
  // The largest floats that round to a finite value.
  const float most = type_ == RowType::kFloat16 ? 0x1.ffdffep15f : 0x1.fefffep127f;
  const float* const end = values + rows * dim_;
  if (!half_width() || ActiveKernels().all_within(values, end - values, most)) return std::nullopt;
  const float* const found =
      std::find_if(values, end, [&](float x) { return std::isfinite(x) && std::abs(x) > most; });
  return found != end ? std::optional(*found) : std::nullopt;
}

}  // namespace mxrec
