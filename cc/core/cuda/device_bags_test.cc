// Runs the GPU kernels, thread by thread, on the CPU.
#include "cc/core/cuda/device_bags.h"

#include <cmath>
#include <tuple>

#include "cc/core/cuda/emulated_device.h"
#include "cc/core/pooling/pool_gradient.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"

namespace mxrec::testing {
namespace {

using gpu::ThreadOrder;

// Both sides of each pack width, and rows of more packs than a dot product has threads.
constexpr int kDims[] = {0, 1, 3, 4, 5, 8, 12, 16, 33, 72};
constexpr int64_t kRows = 20;
// No test expects this value, so one that is left unwritten shows.
constexpr int kUnwritten = 77777;
constexpr double kTolerance = 1e-5;

// Each block has its exact size, for AddressSanitizer, and starts as NaNs or wild numbers.
gpu::DeviceBags Emulated(ThreadOrder order = ThreadOrder::kDown) {
  return gpu::DeviceBags(gpu::EmulateDevice(
      order, [blocks = std::vector<std::vector<uint8_t>>()](int64_t bytes) mutable {
        EXPECT_GT(bytes, 0);
        return blocks.emplace_back(bytes, 0xff).data();
      }));
}

// Any bits that make a number below 1 in size, subnormal ones included.
template <class T>
std::vector<T> SmallValues(Random& random, int64_t size) {
  if constexpr (std::is_same_v<T, float>) {
    return random.Values(size);
  } else {
    std::vector<T> values(size);
    for (T& value : values) {
      do value.bits = random.Bits();
      while (!(std::abs(ValueOf(value)) < 1));
    }
    return values;
  }
}

struct Forward {
  Forward(const Batch& batch, int dim)
      : out(batch.bags() * dim, kUnwritten),
        gathered(batch.size() * dim, kUnwritten),
        rows(batch.size(), kUnwritten),
        winners(batch.mode == Mode::kMax ? out.size() : 0, kUnwritten) {}

  PoolOutputs<float> Outputs() {
    return {out.data(), rows.data(), DataOrNull(winners), gathered.data()};
  }
  BagGradient<float> Gradient(const Batch& batch, const float* upstream) const {
    return {batch.Reduce(), rows.data(), DataOrNull(winners), upstream};
  }

  std::vector<float> out, gathered;
  std::vector<Row> rows;
  std::vector<int32_t> winners;
};

template <class Index = int64_t, class T>
Forward PoolOnDevice(const Batch& batch, const Matrix<T>& matrix,
                     ThreadOrder order = ThreadOrder::kDown) {
  Forward forward(batch, matrix.dim);
  const std::vector<Index> indices(batch.ids.begin(), batch.ids.end());
  Emulated(order).PoolMatrix(matrix, indices.data(), batch.padding.value_or(-1), batch.Reduce(),
                             forward.Outputs());
  return forward;
}

template <class T>
Forward PoolOnHost(const Batch& batch, const Matrix<T>& matrix) {
  Forward forward(batch, matrix.dim);
  PoolMatrix(matrix, batch.ids.data(), batch.padding.value_or(-1), batch.Reduce(),
             forward.Outputs(), {});
  return forward;
}

void CheckSame(const Forward& actual, const Forward& expected) {
  ASSERT_TRUE(SameBits(actual.out, expected.out));
  ASSERT_TRUE(SameBits(actual.gathered, expected.gathered));
  ASSERT_EQ(actual.rows, expected.rows);
  ASSERT_EQ(actual.winners, expected.winners);
}

struct Slices {
  std::vector<int64_t> rows;
  std::vector<float> values;
};

Slices GradientOnDevice(const BagGradient<float>& gradient, int64_t rows, int dim,
                        bool by_frequency = false, ThreadOrder order = ThreadOrder::kDown) {
  Slices slices;
  Emulated(order).MatrixGradient(gradient, rows, dim, by_frequency, [&](int64_t count) {
    slices = {std::vector<int64_t>(count, kUnwritten), std::vector<float>(count * dim, kUnwritten)};
    return RowSlices<float>{slices.rows.data(), slices.values.data()};
  });
  return slices;
}

void CheckGradient(const Batch& batch, const Forward& forward, const std::vector<float>& upstream,
                   int64_t rows, int dim, bool by_frequency, double tolerance) {
  BagGradient<float> gradient = forward.Gradient(batch, upstream.data());
  gradient.scale = 0.5;
  std::map<int64_t, Numbers> sums;
  AddGradientTwin(batch, forward.winners, upstream, dim, gradient.scale, sums);
  std::vector<int64_t> expected_rows;
  Numbers expected;
  for (const auto& [row, sum] : sums) {
    expected_rows.push_back(row);
    const int64_t count = by_frequency ? std::count(batch.ids.begin(), batch.ids.end(), row) : 1;
    for (const double x : sum) expected.push_back(x / count);
  }
  const Slices down = GradientOnDevice(gradient, rows, dim, by_frequency);
  ASSERT_EQ(down.rows, expected_rows);
  ASSERT_TRUE(AllNear(down.values, expected, tolerance));
  ASSERT_TRUE(SameBits(GradientOnDevice(gradient, rows, dim, by_frequency, ThreadOrder::kUp).values,
                       down.values));
}

// Calls check(batch, values, matrix) for every width and kind of batch, and for batches of nothing.
template <class T = float, class Check>
void ForEveryCase(const Check& check) {
  Random random(1);
  for (const int dim : kDims) {
    const std::vector<T> values = SmallValues<T>(random, kRows * dim);
    std::vector<Batch> batches = EveryKindOfBatch(random, 70, kRows);
    for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kSqrtn, Mode::kMax}) {
      batches.push_back({{}, {0}, mode});
      batches.push_back({{}, {0, 0, 0}, mode});
      batches.push_back({{3, 3, 3}, {0, 1, 3}, mode, {}, 3});
    }
    for (const Batch& batch : batches) {
      SCOPED_TRACE(Text(batch.Describe(), ", dim ", dim));
      check(batch, values, Matrix<T>{values.data(), kRows, dim});
    }
  }
}

template <class T>
void CheckForward() {
  ForEveryCase<T>([](const Batch& batch, const std::vector<T>& values, const Matrix<T>& matrix) {
    const Forward forward = PoolOnDevice(batch, matrix);
    const Numbers gathered = GatherTwin(batch, values, matrix.dim);
    const Pooled twin = PoolTwin(batch, gathered, matrix.dim);
    EXPECT_TRUE(AllNear(forward.out, twin.out, kTolerance));
    EXPECT_EQ(forward.winners, twin.winners);
    EXPECT_TRUE(SameBits(forward.gathered, gathered));
    CheckSame(forward, PoolOnHost(batch, matrix));
    CheckSame(PoolOnDevice<int32_t>(batch, matrix, ThreadOrder::kUp), forward);

    std::vector<float> alone(forward.out.size(), kUnwritten);
    Emulated().PoolMatrix(matrix, batch.ids.data(), batch.padding.value_or(-1), batch.Reduce(),
                          {alone.data()});
    EXPECT_TRUE(SameBits(alone, forward.out));
  });
}

TEST(DeviceBagsTest, FloatsPoolLikeTheTwinAndToTheBitsOfTheCpu) { CheckForward<float>(); }
TEST(DeviceBagsTest, HalvesPoolLikeTheTwinAndToTheBitsOfTheCpu) { CheckForward<Half>(); }
TEST(DeviceBagsTest, BFloat16sPoolLikeTheTwinAndToTheBitsOfTheCpu) { CheckForward<BFloat16>(); }

TEST(DeviceBagsTest, TiesInfinitiesAndNansPoolAsOnTheCpu) {
  Random random(2);
  constexpr float kOdd[] = {0.0f, -0.0f, 1, 1, -1, INFINITY, -INFINITY, -INFINITY, NAN};
  for (const int dim : {3, 8}) {
    std::vector<float> values(kRows * dim);
    for (float& value : values) value = kOdd[random.Below(std::size(kOdd))];
    // Row 0 is the padding, and is what a thread reads in its place: it must leave no trace.
    std::fill_n(values.begin(), dim, NAN);
    for (Batch& batch : EveryKindOfBatch(random, 70, kRows)) {
      SCOPED_TRACE(Text(batch.Describe(), ", dim ", dim));
      for (size_t i = 0; i < batch.weights.size(); ++i) {
        if (batch.IsPadding(i)) batch.weights[i] = NAN;
      }
      const Matrix<float> matrix{values.data(), kRows, dim};
      CheckSame(PoolOnDevice(batch, matrix), PoolOnHost(batch, matrix));
    }
  }
}

TEST(DeviceBagsTest, TheMatrixGradientIsTheTwinsInEitherOrderOfThreads) {
  Random random(3);
  ForEveryCase([&](const Batch& batch, const std::vector<float>&, const Matrix<float>& matrix) {
    const Forward forward = PoolOnDevice(batch, matrix);
    const std::vector<float> upstream = random.Values(forward.out.size());
    for (const bool by_frequency : {false, true}) {
      CheckGradient(batch, forward, upstream, kRows, matrix.dim, by_frequency, kTolerance);
    }
  });
}

// The terms are small integers, so any order of adding is exact, and one lost or repeated shows.
TEST(DeviceBagsTest, RunsAroundEveryBoundaryOfTheTreeAreSummedExactly) {
  constexpr int64_t kTile = gpu::kTile, kLevel = kTile * gpu::kFanIn;
  Random random(4);
  for (const int64_t before : {int64_t{0}, int64_t{1}, kTile - 1, kTile}) {
    for (const int64_t size : {kTile, 2 * kTile, kLevel, kLevel + kTile, 2 * kLevel + kTile,
                               kLevel * gpu::kFanIn + kTile}) {
      for (const int64_t hot : {size - 1, size, size + 1}) {
        const int dim = hot % 2 == 0 ? 4 : 1;
        SCOPED_TRACE(Text(hot, " terms after ", before, ", dim ", dim));
        std::vector<int64_t> ids(hot, 1);
        ids.insert(ids.end(), before, 0);
        ids.insert(ids.end(), before == 1 ? 0 : kLevel + 2 * kTile, 2);
        const Batch batch = Batch::Unpooled(ids);
        Forward forward(batch, 0);
        forward.rows.assign(ids.begin(), ids.end());
        std::vector<float> upstream(ids.size() * dim);
        for (float& value : upstream) value = 1 + random.Below(8);
        CheckGradient(batch, forward, upstream, 3, dim, false, 0);
      }
    }
  }
}

TEST(DeviceBagsTest, TheSortSeesEveryBitOfARowAndPutsPaddingLast) {
  for (const int64_t rows : {int64_t{1}, int64_t{255}, int64_t{256}, int64_t{1} << 31, kMaxRows}) {
    SCOPED_TRACE(Text(rows, " rows"));
    Batch batch = Batch::Unpooled({rows - 1, kLeftOut, 0, rows / 2, kLeftOut, rows - 1, 0});
    batch.padding = kLeftOut;
    Forward forward(batch, 0);
    forward.rows.assign(batch.ids.begin(), batch.ids.end());
    CheckGradient(batch, forward, {1, 2, 4, 8, 16, 32, 64}, rows, 1, false, 0);
  }
}

TEST(DeviceBagsTest, TheWeightsGradientIsTheTwins) {
  Random random(5);
  ForEveryCase([&](const Batch& batch, const std::vector<float>&, const Matrix<float>& matrix) {
    if (batch.weights.empty()) return;
    const Forward forward = PoolOnDevice(batch, matrix);
    const std::vector<float> upstream = random.Values(forward.out.size());
    std::vector<float> gradient(batch.size(), kUnwritten);
    Emulated().WeightsGradient(forward.Gradient(batch, upstream.data()), forward.gathered.data(),
                               matrix.dim, gradient.data());
    EXPECT_TRUE(AllNear(gradient,
                        WeightsGradientTwin(batch, forward.gathered, upstream, matrix.dim), 1e-4));
  });
}

TEST(DeviceBagsTest, BagsAreDescribedAsOnTheCpuWhateverTheWinners) {
  ForEveryCase([](const Batch& batch, const std::vector<float>&, const Matrix<float>& matrix) {
    Forward forward = PoolOnDevice(batch, matrix);
    if (!forward.winners.empty()) forward.winners.back() = batch.size();
    std::vector<int64_t> actual(batch.size() + batch.bags() + forward.winners.size(), kUnwritten);
    std::vector<int64_t> expected = actual;
    const auto arguments = [&](std::vector<int64_t>& out) {
      return std::tuple(batch.View(), forward.rows.data(), DataOrNull(forward.winners), matrix.dim,
                        out.data(), out.data() + batch.size(),
                        out.data() + batch.size() + batch.bags());
    };
    std::apply([](auto... all) { Emulated().DescribeBags(all...); }, arguments(actual));
    std::apply(DescribeBags, arguments(expected));
    EXPECT_EQ(actual, expected);
  });
}

TEST(DeviceBagsTest, BagsOfOneWidthNeedNoOffsets) {
  Random random(6);
  const std::vector<float> values = random.Values(kRows * 4);
  const Matrix<float> matrix{values.data(), kRows, 4};
  for (const int64_t width : {0, 1, 5}) {
    Batch batch{{}, {0, width, 2 * width, 3 * width}, Mode::kMean};
    for (int64_t i = 0; i < 3 * width; ++i) batch.ids.push_back(random.Below(kRows));
    const Reduction<float> reduction{Bags::OfWidth(3, width), batch.mode};
    Forward forward(batch, 4);
    Emulated().PoolMatrix(matrix, batch.ids.data(), -1, reduction, forward.Outputs());
    CheckSame(forward, PoolOnHost(batch, matrix));

    const std::vector<float> upstream = random.Values(3 * 4);
    BagGradient<float> gradient = forward.Gradient(batch, upstream.data());
    const Slices expected = GradientOnDevice(gradient, kRows, 4);
    gradient.reduction = reduction;
    ASSERT_TRUE(SameBits(GradientOnDevice(gradient, kRows, 4).values, expected.values));
  }
}

// A GPU faults on a misaligned pack, and so does this test under `--config=asan`.
TEST(DeviceBagsTest, ArraysMayStartAtAnyAddress) {
  Random random(7);
  constexpr int kDim = 8;
  const auto shifted = [](std::vector<float> values) {
    values.insert(values.begin(), 0);
    return values;
  };
  const std::vector<float> values = random.Values(kRows * kDim), odd_values = shifted(values);
  for (const Batch& batch : EveryKindOfBatch(random, 20, kRows)) {
    SCOPED_TRACE(batch.Describe());
    const Forward forward = PoolOnDevice(batch, Matrix<float>{odd_values.data() + 1, kRows, kDim});
    CheckSame(forward, PoolOnHost(batch, Matrix<float>{values.data(), kRows, kDim}));

    const std::vector<float> upstream = random.Values(forward.out.size()), odd = shifted(upstream);
    const BagGradient<float> gradient = forward.Gradient(batch, odd.data() + 1);
    ASSERT_TRUE(
        SameBits(GradientOnDevice(gradient, kRows, kDim).values,
                 GradientOnDevice(forward.Gradient(batch, upstream.data()), kRows, kDim).values));
    if (batch.weights.empty()) continue;
    std::vector<float> out(batch.size());
    Emulated().WeightsGradient(gradient, forward.gathered.data(), kDim, out.data());
    ASSERT_TRUE(AllNear(out, WeightsGradientTwin(batch, forward.gathered, upstream, kDim), 1e-4));
  }
}

// The matrix is null, so reading any row would crash.
TEST(DeviceBagsTest, TheFirstBadIndexIsNamedAndNoRowIsRead) {
  const Matrix<float> matrix{nullptr, kRows, 4};
  for (const int64_t bad : {int64_t{-1}, kRows, int64_t{1} << 32, int64_t{kLeftOut}, INT64_MIN}) {
    const Batch batch = Batch::Unpooled({1, bad, 2, -5});
    const std::string words = Text("indices[1] is ", bad, ", but weight has 20 rows");
    ASSERT_ERROR(Code::kInvalidArgument, words, PoolOnHost(batch, matrix));
    ASSERT_ERROR(Code::kInvalidArgument, words, PoolOnDevice(batch, matrix));
  }
  ASSERT_ERROR(Code::kInvalidArgument, "indices[2] is -1,",
               PoolOnDevice<int32_t>(Batch::Unpooled({0, 1, -1}), matrix));
  const Batch one = Batch::Unpooled({0});
  ASSERT_ERROR(Code::kInvalidArgument, "weight has 0 rows",
               PoolOnDevice(one, Matrix<float>{nullptr, 0, 4}));
  ASSERT_ERROR(Code::kInvalidArgument, "Split the matrix",
               PoolOnDevice(one, Matrix<float>{nullptr, kMaxRows + 1, 4}));
}

TEST(DeviceBagsTest, AGradientOfARowOutsideTheMatrixIsRefused) {
  const Batch batch = Batch::Unpooled({0, 0});
  for (const Row stray : {Row{kRows}, kNoRow}) {
    Forward forward(batch, 4);
    forward.rows = {1, stray};
    ASSERT_ERROR(Code::kInvalidArgument, "past the last, 19",
                 GradientOnDevice(forward.Gradient(batch, nullptr), kRows, 4));
  }
}

}  // namespace
}  // namespace mxrec::testing
