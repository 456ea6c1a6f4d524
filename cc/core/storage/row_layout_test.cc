#include "cc/core/storage/row_layout.h"

#include "cc/core/testing/checks.h"

namespace mxrec::testing {
namespace {

// No rule has both vectors and scalars, so each kind has a case of its own.
RowLayout LayoutOf(const std::string& rule) {
  return {3, MakeOptimizer(rule, {{{"initial_accumulator_value", 7},
                                   {"epsilon", 0},
                                   {"learning_rate_power", 0},
                                   {"l1_regularization_strength", 0},
                                   {"l2_regularization_strength", 0},
                                   {"l2_shrinkage_regularization_strength", 0},
                                   {"beta", 0}}})};
}

std::vector<float> InitialState(const RowLayout& layout) {
  return {layout.initial_state(), layout.initial_state() + layout.state_width()};
}

// Writes a row of 1, 2, 3 with this state, checks that it reads back, and returns its record.
std::vector<float> Store(const RowLayout& layout, const std::vector<float>& state) {
  RowMemory memory(layout.floats(), layout.scalars());
  memory.Reserve(2);
  const std::vector<float> values = {1, 2, 3};
  layout.WriteState(state.data(), memory.InFrame(1));
  layout.WriteValues(values.data(), memory.Floats(1));
  std::vector<float> record(memory.record_bytes() / sizeof(float));
  memory.Pack(1, record.data());

  std::vector<float> values_read(3), state_read(layout.state_width());
  layout.ReadValues(record.data(), values_read.data());
  layout.ReadState(memory.InRecord(record.data()), state_read.data());
  EXPECT_EQ(values_read, values);
  EXPECT_EQ(state_read, state);
  return record;
}

TEST(RowLayoutTest, ARuleWithoutStateStoresValuesAlone) {
  const RowLayout layout = LayoutOf("sgd");
  ASSERT_EQ(layout.state_width(), 0);
  ASSERT_EQ(Store(layout, {}), Floats({1, 2, 3}));
}

TEST(RowLayoutTest, StateVectorsFollowTheValuesEachWithItsOwnStart) {
  const RowLayout layout = LayoutOf("ftrl");
  ASSERT_EQ(Ints({layout.floats(), layout.scalars()}), Ints({9, 0}));
  ASSERT_EQ(InitialState(layout), Floats({7, 7, 7, 0, 0, 0}));
  ASSERT_EQ(Store(layout, {4, 5, 6, 7, 8, 9}), Floats({1, 2, 3, 4, 5, 6, 7, 8, 9}));
}

TEST(RowLayoutTest, AScalarDoesNotWidenTheFrame) {
  const RowLayout layout = LayoutOf("rowwise_adagrad");
  ASSERT_EQ(Ints({layout.floats(), layout.scalars()}), Ints({3, 1}));
  ASSERT_EQ(InitialState(layout), Floats({7}));
  ASSERT_EQ(Store(layout, {4}), Floats({1, 2, 3, 4}));
}

}  // namespace
}  // namespace mxrec::testing
