// The kernels of a table's step. kernels.h says what a kernel is.
#pragma once

#include <algorithm>

#include "cc/core/cuda/gradient_kernels.h"
#include "cc/core/cuda/lookup_kernels.h"
#include "cc/core/optimizers/constraint.h"
#include "cc/core/optimizers/gradient_transform.h"

namespace mxrec::gpu {

MXREC_HOST_DEVICE inline bool IsNumber(float x) { return x - x == 0; }

// Raises its flag if anything that would reach a row is not finite. Thread i takes a pack of the
// upstream gradient, and the weight of id i.
template <int kLanes>
struct CheckFinite {
  BagGradient<float> gradient;  // with a stride
  int dim;
  int32_t* not_finite;

  int64_t count() const {
    const Reduction<float>& reduction = gradient.reduction;
    return std::max(Cell<kLanes>::Count(reduction.bags.count(), dim),
                    reduction.weights != nullptr ? reduction.bags.ids() : 0);
  }

  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    const Bags& bags = gradient.reduction.bags;
    const float* const weights = gradient.reduction.weights;
    if (weights != nullptr && i < bags.ids() && !IsNumber(weights[i])) Reaches(i, i + 1);
    const auto [bag, column] = Cell<kLanes>(i, dim);
    if (bag >= bags.count()) return;
    const auto pack = Floats<kLanes>::From(gradient.upstream + bag * gradient.stride + column);
    bool finite = true;
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) finite &= IsNumber(pack[l]);
    if (!finite) Reaches(bags.Start(bag), bags.Start(bag + 1));
  }

 private:
  MXREC_HOST_DEVICE void Reaches(int64_t begin, int64_t end) const {
    while (begin < end && gradient.rows[begin] == kLeftOut) ++begin;
    if (begin < end) *not_finite = 1;
  }
};

// Keeps a lookup's own row numbers where they still hold. The ids without a row are left wanted.
struct RefindRows {
  IndexView index;
  PaddingView padding;
  const int64_t* keys;
  const Row* seen;
  int64_t ids;
  bool current;
  Row* rows;
  int64_t* wanted_keys;
  int32_t* any_wanted;

  int64_t count() const { return ids; }
  MXREC_HOST_DEVICE void operator()(int64_t i) const {
    Row row = seen[i];
    if (row == kNoRow || (row != kLeftOut && !current)) {
      const int64_t key = keys[i];
      row = padding.IsPaddingIdx(key) || padding.IsPaddingKey(key) ? kLeftOut : index.Find(key);
      if (row == kNoRow) wanted_keys[i] = key, *any_wanted = 1;
    }
    rows[i] = row;
  }
};

// A launch in which a team takes each run, and each of its threads every so many packs of the row.
template <int kLanes>
struct ForEachRun {
  RunSums sums;
  RowsView store;
  GradientTransform transform;

  int64_t count() const { return sums.run_count; }
  int team_size() const { return Team::SizeFor(store.dim / kLanes); }

  static MXREC_HOST_DEVICE float Squares(const float* x) {
    float squares = 0;
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) squares += x[l] * x[l];
    return squares;
  }
};

// The squared norm of each row's gradient, with the regularizer's.
template <int kLanes>
struct SquareRows : ForEachRun<kLanes> {
  float* squares;

  MXREC_HOST_DEVICE void operator()(int64_t run, Team team) const {
    float total = 0;
    for (int column = team.lane * kLanes; column < this->store.dim; column += team.size * kLanes) {
      Floats<kLanes> gradient = this->sums.template Sum<kLanes>(run, column);
      if (this->transform.penalizes()) {
        const float* const values = this->store.Floats(this->sums.runs[run].row) + column;
        this->transform.Apply(gradient.lanes, values, kLanes, gradient.lanes);
      }
      total += this->Squares(gradient.lanes);
    }
    total = team.Sum(total);
    if (team.lane == 0) squares[run] = total;
  }
};

// Leaves the host few enough numbers to add.
struct AddSquares {
  static constexpr int kTotals = 2048;
  const float* squares;
  int64_t size;
  double* totals;

  int64_t count() const { return kTotals; }
  MXREC_HOST_DEVICE void operator()(int64_t first) const {
    double total = 0;
    MXREC_UNROLL_BY(8) for (int64_t i = first; i < size; i += kTotals) total += squares[i];
    totals[first] = total;
  }
};

// Sums each row's gradient and applies it at once, as update_inl.h does.
//
// Nothing is stored until the whole team knows that the row stays finite. A thread keeps its first
// pack in registers until then, and works out any others, of a row wider than its team, anew for
// each pass.
template <class Rule, int kLanes>
struct UpdateRows : ForEachRun<kLanes> {
  Rule rule;
  Constraint constraint;
  float weight_decay, learning_rate;
  bool notes_changes;
  int32_t* overflowed;

  MXREC_HOST_DEVICE void operator()(int64_t run, Team team) const {
    const RowsView& store = this->store;
    const Row row = this->sums.runs[run].row;
    float* const floats = store.Floats(row);
    const int dim = store.dim, first = team.lane * kLanes, step = team.size * kLanes;
    float scalars[Rule::kScalars + 1];
    MXREC_UNROLL for (int j = 0; j < Rule::kScalars; ++j) scalars[j] = store.Scalars(row)[j];
    if (notes_changes && team.lane == 0) store.Changed(row) = 1;
    Part own;
    if (first < dim) own = Read(run, floats, first);

    bool overflows = false;
    if constexpr (Rule::kScalars > 0) {
      float squares = first < dim ? this->Squares(own.gradient.lanes) : 0;
      MXREC_UNROLL_BY(1) for (int column = first + step; column < dim; column += step) {
        squares += this->Squares(Read(run, floats, column).gradient.lanes);
      }
      const uint32_t finite = FiniteBits<Rule::kScalars>(scalars);
      rule.Advance(scalars, team.Sum(squares) / dim);
      overflows = finite & ~FiniteBits<Rule::kScalars>(scalars);
    }

    if (first < dim) Update(own, scalars);
    const auto for_each_updated = [&](const auto& use) {
      if (first < dim) use(own, first);
      MXREC_UNROLL_BY(1) for (int column = first + step; column < dim; column += step) {
        Part other = Read(run, floats, column);
        Update(other, scalars);
        use(other, column);
      }
    };
    float factor = 1;
    if (constraint.bounds_norm) {
      float squares = 0;
      for_each_updated([&](const Part& part, int) { squares += this->Squares(part.floats); });
      factor = constraint.Factor(team.Sum(squares));
    }
    for_each_updated([&](Part part, int) {
      part.ScaleValues(factor);
      overflows |= (part.was_finite & ~FiniteBits<kFloats>(part.floats)) != 0;
    });
    if (team.Any(overflows)) {
      *overflowed = 1;
      return;
    }
    for_each_updated([&](Part part, int column) {
      part.ScaleValues(factor);
      MXREC_UNROLL for (int v = 0; v <= Rule::kVectors; ++v) {
        Floats<kLanes> pack;
        MXREC_UNROLL for (int l = 0; l < kLanes; ++l) pack[l] = part.floats[v * kLanes + l];
        pack.To(floats + v * dim + column);
      }
    });
    MXREC_UNROLL for (int j = 0; j < Rule::kScalars; ++j) {
      if (team.lane == 0) store.Scalars(row)[j] = scalars[j];
    }
  }

 private:
  static constexpr int kFloats = (1 + Rule::kVectors) * kLanes;

  // kLanes columns of a row, laid out like a whole one.
  struct Part {
    MXREC_HOST_DEVICE void ScaleValues(float factor) {
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) floats[l] *= factor;
    }
    float floats[kFloats];
    Floats<kLanes> gradient;
    uint32_t was_finite;  // a bit for each float. What was not may stay so
  };

  template <int kCount>
  static MXREC_HOST_DEVICE uint32_t FiniteBits(const float* floats) {
    uint32_t bits = 0;
    MXREC_UNROLL for (int i = 0; i < kCount; ++i) bits |= uint32_t{IsNumber(floats[i])} << i;
    return bits;
  }

  MXREC_HOST_DEVICE Part Read(int64_t run, const float* floats, int column) const {
    Part part;
    MXREC_UNROLL for (int v = 0; v <= Rule::kVectors; ++v) {
      const auto pack = Floats<kLanes>::From(floats + v * this->store.dim + column);
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) part.floats[v * kLanes + l] = pack[l];
    }
    part.gradient = this->sums.template Sum<kLanes>(run, column);
    this->transform.Apply(part.gradient.lanes, part.floats, kLanes, part.gradient.lanes);
    part.was_finite = FiniteBits<kFloats>(part.floats);
    return part;
  }

  // All but the bound on the row's norm.
  MXREC_HOST_DEVICE void Update(Part& part, const float* scalars) const {
    float* const values = part.floats;
    if (weight_decay != 0) {
      MXREC_UNROLL for (int l = 0; l < kLanes; ++l) {
        values[l] -= values[l] * weight_decay * learning_rate;
      }
    }
    rule.Update({kLanes, part.gradient.lanes, values, values + kLanes, scalars});
    MXREC_UNROLL for (int l = 0; l < kLanes; ++l) values[l] = constraint.Clamped(values[l]);
  }
};

}  // namespace mxrec::gpu
