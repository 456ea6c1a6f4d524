// Searches against a sort of all scores, and draws against the weights of a table that changes.
#include <algorithm>
#include <cmath>
#include <map>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"
#include "cc/core/testing/random.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

// The rows differ in their last digits or not at all, so that no estimate can rank them.
TEST(RetrievalTest, ASearchIsExactOnEveryInstructionSetAndThreadCount) {
  Random random(1);
  for (const auto& [dim, count, size] :
       {std::tuple{1, 2, 300}, {7, 5, 97}, {19, 70, 400}, {2050, 1, 300}, {2050, 17, 200}}) {
    HostTable table(dim == 7 ? OnDisk(Options(dim), 9) : Options(dim, EveryOptimizer().back()));
    const Floats base = random.Values(dim), queries = random.Values(count * dim);
    Ints keys(size), splits;
    Floats values;
    for (int i = 0; i < size; ++i) {
      keys[i] = 1000 - i;
      values.insert(values.end(), base.begin(), base.end());
      values[i * dim + random.Below(dim)] += random.Below(4) * 0x1p-20f;
    }
    Assign(table, keys, values);
    Remove(table, {keys.back()});
    for (int q = 0; q <= count; ++q) splits.push_back(q);

    const int k = 20;
    Numbers expected;
    for (int q = 0; q < count; ++q) {
      std::vector<std::pair<float, int64_t>> all;
      for (int i = 0; i < size - 1; ++i) {
        long double sum = 0;
        for (int d = 0; d < dim; ++d) sum += 1.0L * queries[q * dim + d] * values[i * dim + d];
        if (i != q) all.emplace_back(-sum, keys[i]);
      }
      std::sort(all.begin(), all.end());
      for (int i = 0; i < k; ++i)
        expected.insert(expected.end(), {-all[i].first, 1.0 * all[i].second});
    }
    const auto search = [&, count = count](const Workers& workers) {
      Floats scores(count * k);
      Ints found(count * k);
      table.TopK({queries.data(), count, k, false, keys.data(), splits.data()},
                 {scores.data(), found.data()}, workers);
      Numbers both;
      for (int i = 0; i < count * k; ++i) both.insert(both.end(), {scores[i], 1.0 * found[i]});
      return both;
    };
    ASSERT_TRUE(SameBits(EveryWay(search), expected)) << "dim " << dim;
  }
}

SERIAL_TEST(RetrievalTest, TheWeightsOfDrawsFollowEveryChange) {
  Random random(2);
  TableOptions options = Options(1);
  options.counts_keys = true;
  options.halving_period = 50;
  options.masks_zero = true;
  HostTable table(options);
  for (int round = 0; round < 150; ++round) {
    Ints keys(random.Below(round % 50 == 49 ? 3000 : 60));
    for (int64_t& key : keys) key = random.Below(1 + round * round);
    const Floats ones(keys.size(), 1);
    switch (random.Below(8)) {
      case 0:
        Remove(table, keys);
        break;
      case 1:
        Assign(table, keys, ones);
        break;
      case 2:
        round % 3 ? Load(table, Save(table)) : void(table.Shrink(table.stats().keys / 2, {}));
        break;
      default:
        Train(table, keys, ones);
    }
    const Ints present = Save(table).keys;
    std::vector<double> counts(present.size());
    table.Usage(present.data(), present.size(), counts.data(), {});
    for (const double power : {0.0, 0.75}) {
      std::map<int64_t, double> weights;
      double total = 0;
      for (size_t i = 0; i < present.size(); ++i) {
        if (present[i] != 0)
          total += weights[present[i]] = std::pow(std::max(counts[i], 0x1p-24), power);
      }
      Ints drawn;
      Floats found;
      const Drawn result = table.Draw({40, power, 0}, [&](int64_t count) {
        drawn.resize(count);
        found.resize(count);
        return FoundKeys{found.data(), drawn.data()};
      });
      ASSERT_TRUE(AllNear({result.total_weight}, {total}, 1e-6)) << "round " << round;
      ASSERT_EQ(drawn.size(), weights.empty() ? 0 : 40);
      for (size_t i = 0; i < drawn.size(); ++i) ASSERT_NEAR(found[i], weights.at(drawn[i]), 1e-4);
    }
  }
}

}  // namespace
}  // namespace mxrec::testing
