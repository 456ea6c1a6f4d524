// Times the core's Adagrad step of workload A, on real threads and on more than the machine has.
//
// Its arguments are the table's rows, the real threads, and the thread counts to simulate. It
// prints a line for each count, the real one first: the milliseconds of a step on keys that are all
// new, uniform and Zipf.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>

#include "cc/core/table/host_table.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec {
namespace {

constexpr int kDim = 64, kBags = 4096, kWidth = 32, kIds = kBags * kWidth, kBatches = 16;
using Batches = std::vector<std::vector<int64_t>>;

double Now() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count();
}

// Runs every task on this thread, hands each to the least busy of its imagined ones, and charges
// the busiest. It knows nothing of waking threads, or of the memory and the caches that they would
// share.
class Simulation {
 public:
  Workers On(int threads) {
    return Workers::Pretending(threads, [this, threads](int64_t count, const Workers::Task& task) {
      std::vector<double> busy(threads);
      const double start = Now();
      for (int64_t i = 0; i < count; ++i) {
        const double before = Now();
        task(i);
        const double spent = Now() - before;
        *std::min_element(busy.begin(), busy.end()) += spent;
      }
      saved_ += Now() - start - *std::max_element(busy.begin(), busy.end());
    });
  }
  double Clock() const { return Now() - saved_; }

 private:
  double saved_ = 0;
};

class Trainer {
 public:
  explicit Trainer(const Simulation& simulation) : simulation_(simulation), table_(Options()) {}

  double MedianStep(const Batches& batches, const Workers& workers) {
    std::vector<double> times;
    for (const std::vector<int64_t>& keys : batches) {
      const double start = simulation_.Clock();
      const Reduction<float> reduction{Bags::OfWidth(kBags, kWidth)};
      const uint64_t version =
          table_.Lookup({keys.data(), reduction}, {out_.data(), rows_.data()}, workers);
      const std::vector<KeyGradient> gradients{
          {{reduction, rows_.data(), nullptr, upstream_.data()}, keys.data(), version}};
      Table::ApplyAll({{&table_, &gradients, 0.05}}, workers);
      times.push_back(simulation_.Clock() - start);
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

 private:
  static TableOptions Options() {
    TableOptions options;
    options.dim = kDim;
    options.initializer = {Initializer::Kind::kUniform, -0.05, 0.1};
    options.optimizer =
        Adagrad(Hyperparameters({{"initial_accumulator_value", 0.1}, {"epsilon", 1e-7}}));
    return options;
  }

  const Simulation& simulation_;
  HostTable table_;
  std::vector<float> out_ = std::vector<float>(kBags * kDim),
                     upstream_ = std::vector(out_.size(), 0.5f);
  std::vector<Row> rows_ = std::vector<Row>(kIds);
};

// The key of each id is draw().
template <class Draw>
Batches Drawn(int64_t count, Draw draw) {
  Batches batches(count, std::vector<int64_t>(kIds));
  for (std::vector<int64_t>& keys : batches)
    std::generate(keys.begin(), keys.end(), std::ref(draw));
  return batches;
}

void Run(int64_t rows, int real_threads, const std::vector<int>& simulated) {
  std::mt19937_64 random(1);
  std::vector<int64_t> keys;
  const Batches fresh = Drawn(rows / kIds + 1, [&] { return keys.emplace_back(random()); });
  std::shuffle(keys.begin(), keys.end(), random);
  std::vector<double> weights(keys.size());
  for (size_t rank = 0; rank < keys.size(); ++rank) weights[rank] = std::pow(rank + 1, -1.05);
  std::discrete_distribution<int64_t> ranks(weights.begin(), weights.end());
  const Batches uniform = Drawn(kBatches, [&] { return keys[random() % keys.size()]; });
  const Batches zipf = Drawn(kBatches, [&] { return keys[ranks(random)]; });

  Simulation simulation;
  testing::ThreadPool pool(real_threads - 1);
  std::vector<Workers> all{pool.workers()};
  for (const int threads : simulated) all.push_back(simulation.On(threads));
  Trainer(simulation).MedianStep(fresh, all[0]);  // a machine's first touch of memory is slow
  for (const Workers& workers : all) {
    Trainer trainer(simulation);
    for (const Batches* const batches : {&fresh, &uniform, &zipf}) {
      std::printf("%f ", trainer.MedianStep(*batches, workers));
    }
    std::printf("\n");
  }
}

}  // namespace
}  // namespace mxrec

int main(int argc, char** argv) {
  std::vector<int> simulated;
  for (int i = 3; i < argc; ++i) simulated.push_back(std::stoi(argv[i]));
  mxrec::Run(std::stoll(argv[1]), std::stoi(argv[2]), simulated);
}
