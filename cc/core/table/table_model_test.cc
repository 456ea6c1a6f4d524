// Random calls on a Table and on a std::map, which must stay alike.
#include <algorithm>
#include <map>
#include <set>

#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {
namespace {

struct Scenario {
  OptimizerTwin optimizer;
  int dim;
  int64_t keys;  // how many different ones occur
  int64_t bags;  // the most in a batch
  int64_t capacity = kMaxRows;
  std::optional<int64_t> padding = {};
};

class Comparison {
 public:
  explicit Comparison(const Scenario& scenario)
      : scenario_(scenario), dim_(scenario.dim), options_(TableOf(scenario)), table_(options_) {}

  void Run(int calls) {
    // Once the table and its model differ, later calls would only repeat the failure.
    for (int call = 0; call < calls && !::testing::Test::HasFailure(); ++call) {
      SCOPED_TRACE(Text(scenario_.optimizer.name, ", call ", call));
      // Lookups wait for a later step, so that other calls come between the two.
      const int64_t choice = random_.Below(20);
      if (choice < 8) {
        Lookup();
      } else if (choice < 13) {
        Step();
      } else if (choice < 15) {
        AssignSome();
      } else if (choice < 18) {
        RemoveSome();
      } else if (choice < 19) {
        saved_ = Save(table_, workers_);
        saved_model_ = model_;
      } else {
        Load(table_, saved_, workers_);
        model_ = saved_model_;
      }
      Compare();
    }
  }

  int refusals() const { return refusals_; }

 private:
  struct Model {
    std::map<int64_t, RowTwin> rows;
    int64_t step = 0;
    int64_t inserted = 0;
  };

  static TableOptions TableOf(const Scenario& scenario) {
    TableOptions options = Options(scenario.dim, scenario.optimizer);
    options.initializer = {Initializer::Kind::kUniform, -1, 2};
    options.capacity = scenario.capacity;
    options.padding_idx = scenario.padding;
    return options;
  }

  // Spreads small numbers over all of int64, and keeps 0.
  static int64_t KeyOf(int64_t number) { return Mix64(number); }

  std::vector<int64_t> SomeKeys() {
    std::vector<int64_t> keys(random_.Below(scenario_.keys / 2));
    for (int64_t& key : keys) key = KeyOf(random_.Below(scenario_.keys));
    return keys;
  }

  Numbers ValuesOf(int64_t key) const {
    if (model_.rows.count(key) > 0) return model_.rows.at(key).values;
    std::vector<float> values(dim_);
    options_.initializer.Fill(options_.seed, key, dim_, values.data());
    return values;
  }

  // Makes a call that gives each key a row. Returns false if the table had to refuse it.
  bool Admit(const std::vector<int64_t>& keys, const std::function<void()>& call) {
    std::set<int64_t> absent;
    for (const int64_t key : keys) {
      if (key != scenario_.padding && model_.rows.count(key) == 0) absent.insert(key);
    }
    if (const int64_t needed = model_.rows.size() + absent.size(); needed > scenario_.capacity) {
      const Saved before = Save(table_);
      EXPECT_ERROR(Code::kResourceExhausted, Text(needed, " rows"), call());
      EXPECT_TRUE(Save(table_) == before);
      ++refusals_;
      return false;
    }
    call();
    for (const int64_t key : absent) {
      model_.rows.emplace(key, RowTwin{ValuesOf(key), scenario_.optimizer.InitialState(dim_)});
    }
    model_.inserted += absent.size();
    return true;
  }

  void Lookup() {
    const auto kinds = EveryKindOfBatch(random_, random_.Below(scenario_.bags), scenario_.keys);
    Batch batch = kinds[random_.Below(kinds.size())];
    batch.padding = scenario_.padding;
    const std::vector<float> default_row = random_.Values(random_.OneIn(3) ? dim_ : 0);
    Numbers gathered;
    for (int64_t& key : batch.ids) {
      key = KeyOf(key);
      const bool defaulted = !default_row.empty() && model_.rows.count(key) == 0;
      const Numbers row = defaulted ? Numbers(default_row) : ValuesOf(key);
      gathered.insert(gathered.end(), row.begin(), row.end());
    }
    LookupRequest request;
    request.default_row = DataOrNull(default_row);
    Looked& looked = waiting_.emplace_back(Look(table_, batch, request, workers_));
    const Pooled expected = PoolTwin(batch, gathered, dim_);
    ASSERT_TRUE(AllNear(looked.out, expected.out, 1e-4));
    ASSERT_EQ(looked.winners, expected.winners);
    looked.upstream = random_.Values(looked.out.size());
  }

  void Step() {
    constexpr float kRate = 0.125;
    std::vector<KeyGradient> gradients;
    std::vector<int64_t> keys;
    std::map<int64_t, Numbers> sums;
    for (const Looked& looked : waiting_) {
      const float scale = random_.Values(1)[0];
      gradients.emplace_back(looked.Gradient()).gradient.scale = scale;
      keys.insert(keys.end(), looked.batch.ids.begin(), looked.batch.ids.end());
      AddGradientTwin(looked.batch, looked.winners, looked.upstream, dim_, scale, sums);
    }
    if (Admit(keys, [&] { Apply(table_, gradients, kRate, workers_); })) {
      ++model_.step;
      for (const auto& [key, sum] : sums) {
        scenario_.optimizer.Update(sum, kRate, model_.step, model_.rows.at(key));
      }
    }
    waiting_.clear();
  }

  void AssignSome() {
    const std::vector<int64_t> keys = SomeKeys();
    const std::vector<float> values = random_.Values(keys.size() * dim_);
    if (!Admit(keys, [&] { table_.Assign(keys.data(), keys.size(), values.data(), workers_); })) {
      return;
    }
    for (size_t i = 0; i < keys.size(); ++i) {
      if (keys[i] != scenario_.padding) model_.rows.at(keys[i]).values = Slice(values, i, dim_);
    }
  }

  void RemoveSome() {
    const std::vector<int64_t> keys = SomeKeys();
    Remove(table_, keys);
    for (const int64_t key : keys) model_.rows.erase(key);
  }

  static Numbers Slice(const std::vector<float>& all, int64_t row, int width) {
    return Numbers(all.begin() + row * width, all.begin() + (row + 1) * width);
  }

  void Compare() {
    const Saved saved = Save(table_, workers_);
    ASSERT_EQ(table_.stats().keys, model_.rows.size());
    ASSERT_EQ(saved.counters.step, model_.step);
    ASSERT_EQ(saved.counters.inserted, model_.inserted);
    std::map<int64_t, RowTwin> rows;
    for (size_t i = 0; i < saved.keys.size(); ++i) {
      const RowTwin& row = rows[saved.keys[i]] = {Slice(saved.values, i, dim_),
                                                  Slice(saved.state, i, table_.state_width())};
      ASSERT_TRUE(model_.rows.count(saved.keys[i]) == 1);
      ASSERT_TRUE(AllNear(row.values, model_.rows[saved.keys[i]].values, 1e-4));
      ASSERT_TRUE(AllNear(row.state, model_.rows[saved.keys[i]].state, 1e-4));
    }
    ASSERT_EQ(rows.size(), model_.rows.size());
    ASSERT_EQ(rows.size(), saved.keys.size());
    // The model takes on the table's rounding, which would else build up and change a max's winner.
    model_.rows = std::move(rows);
  }

  const Scenario scenario_;
  const int dim_;
  const TableOptions options_;
  HostTable table_;
  Model model_, saved_model_;
  Saved saved_;
  std::vector<Looked> waiting_;
  Random random_{1};
  ThreadPool pool_{2};
  const Workers workers_ = pool_.workers();
  int refusals_ = 0;
};

const std::map<std::string, double> kAdagrad = {{"initial_accumulator_value", 0.1},
                                                {"epsilon", 1e-7}};

TEST(TableModelTest, AGrowingTableBehavesLikeAMap) {
  Comparison({{"sgd"}, 1, 60, 12}).Run(1000);
  Comparison({{"adam", {{"beta_1", 0.8}, {"beta_2", 0.9}, {"epsilon", 0.01}}, 0.1}, 8, 60, 12})
      .Run(1000);
}

TEST(TableModelTest, AFixedTableWithPaddingBehavesLikeAMapAndRefusesWhatDoesNotFit) {
  Comparison comparison({{"rowwise_adagrad", kAdagrad}, 5, 60, 12, /*capacity=*/40, /*padding=*/0});
  comparison.Run(1500);
  ASSERT_GT(comparison.refusals(), 10);
}

TEST(TableModelTest, CallsOfManyTasksBehaveLikeAMap) {
  Comparison({{"adagrad", kAdagrad}, 3, 20000, 6000, kMaxRows, /*padding=*/0}).Run(50);
}

}  // namespace
}  // namespace mxrec::testing
