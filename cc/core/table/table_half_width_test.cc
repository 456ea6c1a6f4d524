// Tables of 16-bit rows, beside float32 ones and a list of every 16-bit value.
#include <algorithm>
#include <cmath>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

constexpr RowType kHalfWidthTypes[] = {RowType::kBFloat16, RowType::kFloat16};

TableOptions WithRowType(RowType type, TableOptions options) {
  options.row_type = type;
  return options;
}

// The finite values from 0 up, in the order of their bits.
std::vector<float> ValuesOf(RowType type) {
  const int digits = type == RowType::kFloat16 ? 10 : 7, bias = digits == 10 ? 15 : 127;
  std::vector<float> values;
  for (int bits = 0; bits < (2 * bias + 1) << digits; ++bits) {
    const int exponent = bits >> digits, fraction = bits % (1 << digits);
    values.push_back(std::ldexp(fraction + (exponent > 0) * (1 << digits),
                                std::max(exponent, 1) - bias - digits));
  }
  return values;
}

// The values on either side of x, which are the same if it is one.
std::pair<float, float> Around(const std::vector<float>& values, float x) {
  const auto above = std::lower_bound(values.begin(), values.end(), std::abs(x));
  const float below = *above == std::abs(x) ? *above : above[-1];
  return x < 0 ? std::pair(-*above, -below) : std::pair(below, *above);
}

TEST(TableHalfWidthTest, AnAssignedValueGoesToTheNearestAndAtATieToTheEven) {
  for (const RowType type : kHalfWidthTypes) {
    const std::vector<float> values = ValuesOf(type);
    std::vector<float> given, expected;
    for (size_t i = 0; i + 1 < values.size(); ++i) {
      const float tie = (1.0 * values[i] + values[i + 1]) / 2, sign = i % 3 ? 1 : -1;
      for (const float x :
           {values[i], std::nextafter(tie, 0.0f), tie, std::nextafter(tie, INFINITY)}) {
        given.push_back(sign * x);
        expected.push_back(sign * values[i + (x > tie || (x == tie && i % 2))]);
      }
    }
    for (const float x : {values.back(), INFINITY, -INFINITY, NAN}) {
      given.push_back(x), expected.push_back(x);
    }
    constexpr int kDim = 37;
    given.resize((given.size() / kDim + 1) * kDim), expected.resize(given.size());
    const auto exported = [&](const Workers& workers) {
      HostTable table(WithRowType(type, Options(kDim)));
      Assign(table, KeyRange(0, given.size() / kDim), given);
      return Save(table, workers).values;
    };
    ASSERT_TRUE(SameBits(EveryWay(exported), expected));
  }
}

TEST(TableHalfWidthTest, LookupsEqualThoseOfAFloatTableWithTheSameValues) {
  for (const RowType type : kHalfWidthTypes) {
    for (const int dim : {1, 3, 8, 16, 21, 64, 200}) {
      SCOPED_TRACE(Text(NameOf(type), ", dim ", dim));
      TableOptions options = Options(dim);
      options.padding_idx = 0;
      HostTable half_width(WithRowType(type, dim == 21 ? OnDisk(options, 5) : options)),
          wide(options);
      Random random(dim);
      Assign(half_width, KeyRange(0, 30), random.Values(30 * dim));
      Load(wide, Save(half_width));
      // The first is not exact in 16 bits.
      for (const std::vector<float>& row : {random.Values(dim), std::vector<float>(dim, 0.5)}) {
        LookupRequest request;
        request.default_row = row.data();
        std::vector<Batch> batches = EveryKindOfBatch(random, 12, 40);
        batches.push_back(Batch::Unpooled(KeyRange(1, 40)));
        for (const Batch& batch : batches) {
          const auto look = [&](const Workers& w) {
            return Look(half_width, batch, request, w).out;
          };
          ASSERT_TRUE(SameBits(EveryWay(look), Look(wide, batch, request).out));
        }
      }
    }
  }
}

TEST(TableHalfWidthTest, AStepLandsBesideTheFloatResultAndLeavesTheSameState) {
  const std::map<std::string, double> adagrad = {{"initial_accumulator_value", 0.1},
                                                 {"epsilon", 1e-7}};
  const OptimizerTwin optimizers[] = {
      {"sgd", {}, 0.1},
      {"rowwise_adagrad", adagrad},
      {"adam", {{"beta_1", 0.8}, {"beta_2", 0.9}, {"epsilon", 0.01}}}};
  for (const RowType type : kHalfWidthTypes) {
    const std::vector<float> values = ValuesOf(type);
    for (const OptimizerTwin& optimizer : optimizers) {
      for (const int dim : {1, 7, 16, 64}) {
        SCOPED_TRACE(Text(NameOf(type), ", ", optimizer.name, ", dim ", dim));
        TableOptions options = Options(dim, optimizer);
        options.initializer = {Initializer::Kind::kUniform, -1, 2};
        options.transform.l2 = 0.25;
        const std::vector<int64_t> keys = KeyRange(0, 50);
        const std::vector<float> upstream = Random(1).Values(50 * dim);
        HostTable half_width(WithRowType(type, options)), wide(options);
        Assign(wide, keys, Read(half_width, keys));
        const Looked looked = Look(wide, Batch::Unpooled(keys));
        KeyGradient anywhere = looked.Gradient();
        anywhere.index_version = 0;
        ASSERT_EQ(half_width.SquaredNorm({anywhere}, {}), wide.SquaredNorm({anywhere}, {}));

        Train(wide, keys, upstream, 0.1);
        const Numbers stepped = EveryWay([&](const Workers& workers) {
          HostTable table(half_width.options());
          Train(table, keys, upstream, 0.1, workers);
          EXPECT_TRUE(SameBits(Save(table).state, Save(wide).state));
          return Save(table).values;
        });
        const std::vector<float> exact = Save(wide).values;
        for (size_t i = 0; i < exact.size(); ++i) {
          const auto [below, above] = Around(values, exact[i]);
          ASSERT_TRUE(stepped[i] == below || stepped[i] == above);
        }
      }
    }
  }
}

TEST(TableHalfWidthTest, StepsFarBelowTheLastDigitAddUp) {
  for (const auto& [type, start, step] :
       {std::tuple(RowType::kBFloat16, 1.0f, 1e-4f), std::tuple(RowType::kFloat16, -1.0f, -1e-5f),
        std::tuple(RowType::kFloat16, 0.0f, 1e-9f)}) {
    TableOptions options = WithRowType(type, Options(64));
    options.initializer.offset = start;
    HostTable table(options);
    for (int i = 0; i < 200; ++i) Train(table, KeyRange(0, 64), std::vector<float>(64 * 64, -step));
    std::vector<double> by_key(64), by_column(64);
    const std::vector<float> values = Save(table).values;
    double mean = 0;
    for (int i = 0; i < 64 * 64; ++i) {
      const double share = (values[i] - start) / (200.0 * step);
      by_key[i / 64] += share / 64, by_column[i % 64] += share / 64, mean += share / (64 * 64);
    }
    // Shared noise would leave a whole key or column as far off as one value, about 0.6.
    ASSERT_TRUE(AllNear({mean}, {1}, 0.02));
    ASSERT_TRUE(AllNear(by_key, std::vector<double>(64, 1), 0.17));
    ASSERT_TRUE(AllNear(by_column, std::vector<double>(64, 1), 0.17));
  }
}

TEST(TableHalfWidthTest, RoundingFollowsTheSeedAndKeyAndNotTheRowOrFrame) {
  const auto trained = [](uint64_t seed, const std::vector<int64_t>& keys, bool on_disk = false) {
    TableOptions options =
        WithRowType(RowType::kBFloat16, on_disk ? OnDisk(Options(64), 1) : Options(64));
    options.seed = seed;
    HostTable table(options);
    Assign(table, keys, std::vector<float>(keys.size() * 64));
    Train(table, {7}, std::vector<float>(64, 0.3));
    return Read(table, {7});
  };
  ASSERT_TRUE(SameBits(trained(1, {7}), trained(1, {5, 6, 7})));
  ASSERT_TRUE(SameBits(trained(1, {7}), trained(1, {5, 6, 7}, /*on_disk=*/true)));
  ASSERT_TRUE(trained(1, {7}) != trained(2, {7}));
}

TEST(TableHalfWidthTest, AnUpdateBeyondTheRangeLeavesItsRowAndAnAssignmentIsRefused) {
  HostTable table(WithRowType(RowType::kFloat16,
                              Options(2, {"momentum", {{"momentum", 0.5}, {"nesterov", 0}}})));
  Assign(table, {1, 2}, {60000, 1, 3, 4});
  Looked looked = Look(table, Batch::Unpooled({1, 2}));
  looked.upstream = {-10000, 1, 1, 1};
  ASSERT_TRUE(Apply(table, {looked.Gradient()}) == StepOutcome::kOverflowed);
  ASSERT_EQ(Save(table).values, Floats({60000, 1, 2, 3}));
  ASSERT_EQ(Save(table).state, Floats({0, 0, -1, -1}));
  ASSERT_ERROR(Code::kInvalidArgument, "cannot hold the value 65520",
               Assign(table, {3}, {0, 65520}));
  Saved saved = Save(table);
  saved.values[3] = -1e6;
  ASSERT_ERROR(Code::kInvalidArgument, "row_dtype='float16'", Load(table, saved));
  ASSERT_EQ(table.stats().keys, 2);
}

}  // namespace
}  // namespace mxrec::testing
