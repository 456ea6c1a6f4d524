// Steps with a regularizer, clipping or a constraint, against the same arithmetic in double.
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

constexpr GradientTransform kTransforms[] = {
    {}, {0.25, 0}, {0.125, 0.5}, {0, 0.5, 0.75}, {0, 0, 1}};

TableOptions RandomRows(int dim) {
  TableOptions options = Options(dim);
  options.initializer = {Initializer::Kind::kUniform, -1, 2};
  return options;
}

Looked RandomGradient(const Table& table, int64_t ids) {
  Random random(ids);
  std::vector<int64_t> keys(ids);
  for (int64_t& key : keys) key = random.Below(ids);
  Looked looked = Look(table, Batch::Unpooled(keys));
  for (float& value : looked.upstream) value = random.Below(8193) / 4096.f - 1;
  return looked;
}

// Each key's gradient, with the penalty of its initial values.
std::map<int64_t, Numbers> PenalizedTwin(const Table& table, const Looked& looked) {
  const GradientTransform& transform = table.options().transform;
  std::map<int64_t, Numbers> sums;
  AddGradientTwin(looked.batch, {}, looked.upstream, table.dim(), 1, sums);
  for (auto& [key, sum] : sums) {
    const std::vector<float> row = Read(table, {key});
    for (int d = 0; d < table.dim(); ++d) {
      sum[d] += transform.l1 * ((row[d] > 0) - (row[d] < 0)) + 2.0 * transform.l2 * row[d];
    }
  }
  return sums;
}

TEST(TableTransformTest, TheGradientIsPenalizedThenClippedThenScaled) {
  for (const int dim : {1, 8, 17, 64}) {
    for (const GradientTransform& transform : kTransforms) {
      TableOptions options = RandomRows(dim);
      options.transform = transform;
      const HostTable untrained(options);
      const Looked looked = RandomGradient(untrained, 40);
      std::vector<int64_t> keys;
      Numbers expected;
      const double most = transform.clip_value != 0 ? transform.clip_value : INFINITY;
      for (const auto& [key, sum] : PenalizedTwin(untrained, looked)) {
        keys.push_back(key);
        for (int d = 0; d < dim; ++d)
          expected.push_back(Read(untrained, {key})[d] - 0.5 * std::clamp(sum[d], -most, most));
      }
      const Numbers actual = EveryWay([&](const Workers& workers) -> Numbers {
        HostTable table(options);
        const std::vector<KeyGradient> gradients = {looked.Gradient()};
        Table::ApplyAll({{&table, &gradients, 1, true, nullptr, /*scale=*/0.5}}, workers);
        return Read(table, keys);
      });
      ASSERT_TRUE(AllNear(actual, expected, 1e-5));
    }
  }
}

TEST(TableTransformTest, ANormHasTheSameBitsEveryWayAndChangesNothing) {
  for (const auto& [dim, ids] : {std::pair{3, 50}, {16, 9000}, {64, 9000}}) {
    TableOptions options = RandomRows(dim);
    options.transform = kTransforms[dim == 16 ? 0 : 2];
    for (const TableOptions& stored : {options, OnDisk(options, 20)}) {
      HostTable table(stored);
      Assign(table, {0, 1}, std::vector<float>(2 * dim, 0.5));
      const Looked looked = RandomGradient(table, ids);
      double expected = 0;
      for (const auto& [key, sum] : PenalizedTwin(table, looked)) {
        for (const double g : sum) expected += g * g;
      }
      const Saved before = Save(table);
      const Numbers actual = EveryWay([&](const Workers& workers) {
        return Numbers(1, table.SquaredNorm({looked.Gradient()}, workers) / expected);
      });
      ASSERT_TRUE(AllNear(actual, Numbers(1, 1), 1e-6));
      ASSERT_TRUE(Save(table) == before);
    }
  }
}

TEST(TableTransformTest, AConstraintActsOnTheUpdatedValuesAlone) {
  const Constraint non_negative{true}, halfway{false, true, 1, 3, /*rate=*/0.5};
  for (const auto& [constraint, expected] :
       {std::pair{non_negative, std::vector<float>{0, 4}}, {halfway, {-2.4, 3.2}}}) {
    TableOptions options = Options(2, {"momentum", {{"momentum", 0.5}, {"nesterov", 0}}});
    options.constraint = constraint;
    HostTable table(options);
    Train(table, {7}, {3, -4});
    ASSERT_TRUE(AllNear(Read(table, {7}), expected, 1e-6));
    ASSERT_EQ(Save(table).state, Floats({-3, 4}));
  }
}

TEST(TableTransformTest, APenaltyThatOverflowsLeavesItsRowAsItWas) {
  TableOptions options =
      Options(1, {"adagrad", {{"initial_accumulator_value", 0}, {"epsilon", 1}}});
  options.transform.l2 = 0.5;
  for (const int64_t huge : {0, 25, 49}) {
    HostTable table(options);
    std::vector<float> values(50, 0);
    values[huge] = 1e30;
    Assign(table, KeyRange(0, 50), values);
    ASSERT_TRUE(Apply(table, {Look(table, Batch::Unpooled(KeyRange(0, 50))).Gradient()}) ==
                StepOutcome::kOverflowed);
    const Saved saved = Save(table);
    for (int64_t key = 0; key < 50; ++key) {
      ASSERT_EQ(saved.values[key], key == huge ? 1e30f : -1 / std::sqrt(2.f));
      ASSERT_EQ(saved.state[key], key == huge ? 0 : 1);
    }
  }
}

}  // namespace
}  // namespace mxrec::testing
