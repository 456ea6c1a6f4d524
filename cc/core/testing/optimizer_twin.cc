#include "cc/core/testing/optimizer_twin.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace mxrec::testing {
namespace {

OptimizerTwin FtrlWith(double power, double l1, double l2, double shrinkage, double beta) {
  return {"ftrl",
          {{"initial_accumulator_value", 0.1},
           {"learning_rate_power", power},
           {"l1_regularization_strength", l1},
           {"l2_regularization_strength", l2},
           {"l2_shrinkage_regularization_strength", shrinkage},
           {"beta", beta}}};
}

}  // namespace

const std::vector<OptimizerTwin>& EveryOptimizer() {
  // The large epsilons show whether one stands inside or outside its square root.
  static const std::vector<OptimizerTwin> all = {
      {"sgd"},
      {"sgd", {}, /*weight_decay=*/0.1},
      {"momentum", {{"momentum", 0.9}, {"nesterov", 0}}},
      {"momentum", {{"momentum", 0.8}, {"nesterov", 1}}},
      {"adagrad", {{"initial_accumulator_value", 0.1}, {"epsilon", 0.05}}},
      {"rowwise_adagrad", {{"initial_accumulator_value", 0.1}, {"epsilon", 0.05}}},
      {"adam", {{"beta_1", 0.9}, {"beta_2", 0.999}, {"epsilon", 1e-7}}},
      {"adam", {{"beta_1", 0.8}, {"beta_2", 0.9}, {"epsilon", 0.05}}, /*weight_decay=*/0.1},
      {"amsgrad", {{"beta_1", 0.9}, {"beta_2", 0.5}, {"epsilon", 0.05}}},
      FtrlWith(-0.5, 0, 0, 0, 0),
      FtrlWith(-0.5, 0.5, 0.2, 0.1, 0.3),
      FtrlWith(-0.3, 0.5, 0.2, 0.1, 0.3),
      FtrlWith(0, 0.5, 0, 0, 0),
      {"rmsprop", {{"rho", 0.9}, {"momentum", 0}, {"epsilon", 0.05}}},
      {"rmsprop_momentum", {{"rho", 0.8}, {"momentum", 0.7}, {"epsilon", 0.05}}},
      {"centered_rmsprop", {{"rho", 0.8}, {"momentum", 0}, {"epsilon", 0.05}}},
      {"centered_rmsprop_momentum", {{"rho", 0.9}, {"momentum", 0.6}, {"epsilon", 0.05}}},
      {"adadelta", {{"rho", 0.9}, {"epsilon", 0.05}}},
      {"adamax", {{"beta_1", 0.8}, {"beta_2", 0.9}, {"epsilon", 0.05}}},
      {"nadam", {{"beta_1", 0.8}, {"beta_2", 0.9}, {"epsilon", 0.05}}},
      {"lion", {{"beta_1", 0.7}, {"beta_2", 0.9}}},
  };
  return all;
}

Numbers OptimizerTwin::InitialState(int dim) const {
  const std::map<std::string, int> widths = {{"sgd", 0},
                                             {"momentum", dim},
                                             {"adagrad", dim},
                                             {"rowwise_adagrad", 1},
                                             {"adam", 2 * dim},
                                             {"amsgrad", 3 * dim},
                                             {"ftrl", 2 * dim},
                                             {"rmsprop", dim},
                                             {"rmsprop_momentum", 2 * dim},
                                             {"centered_rmsprop", 2 * dim},
                                             {"centered_rmsprop_momentum", 3 * dim},
                                             {"adadelta", 2 * dim},
                                             {"adamax", 2 * dim},
                                             {"nadam", 2 * dim},
                                             {"lion", dim}};
  Numbers state(widths.at(name));
  if (const auto initial = settings.find("initial_accumulator_value"); initial != settings.end()) {
    std::fill_n(state.begin(), std::min(dim, widths.at(name)), initial->second);
  }
  return state;
}

void OptimizerTwin::Update(const Numbers& gradient, double rate, int64_t step, RowTwin& row) const {
  const auto h = [this](const char* setting) { return settings.at(setting); };
  const int dim = gradient.size();
  if (name == "rowwise_adagrad") {
    row.state[0] +=
        std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0) / dim;
  }
  for (int d = 0; d < dim; ++d) {
    const auto slot = [&](int i) -> double& { return row.state[i * dim + d]; };
    const double g = gradient[d];
    double& w = row.values[d];
    w -= w * weight_decay * rate;

    if (name == "sgd") {
      w -= rate * g;
    } else if (name == "momentum") {
      const double velocity = slot(0) = h("momentum") * slot(0) - rate * g;
      w += h("nesterov") ? h("momentum") * velocity - rate * g : velocity;
    } else if (name == "adagrad") {
      slot(0) += g * g;
      w -= rate * g / std::sqrt(slot(0) + h("epsilon"));
    } else if (name == "rowwise_adagrad") {
      w -= rate * g / std::sqrt(row.state[0] + h("epsilon"));
    } else if (name == "adam" || name == "amsgrad") {
      const double b1 = h("beta_1"), b2 = h("beta_2");
      const double alpha = rate * std::sqrt(1 - std::pow(b2, step)) / (1 - std::pow(b1, step));
      const double m = slot(0) = b1 * slot(0) + (1 - b1) * g;
      double v = slot(1) = b2 * slot(1) + (1 - b2) * g * g;
      if (name == "amsgrad") v = slot(2) = std::max(slot(2), v);
      w -= alpha * m / (std::sqrt(v) + h("epsilon"));
    } else if (name == "ftrl") {
      const double power = -h("learning_rate_power"), l1 = h("l1_regularization_strength");
      const double l2 = h("l2_regularization_strength") + h("beta") / (2 * rate);
      const double shrunk = g + 2 * h("l2_shrinkage_regularization_strength") * w;
      const double before = std::pow(slot(0), power), after = std::pow(slot(0) += g * g, power);
      const double linear = slot(1) += shrunk - (after - before) / rate * w;
      w = (std::clamp(linear, -l1, l1) - linear) / (after / rate + 2 * l2);
    } else if (name.find("rmsprop") != std::string::npos) {
      const double rho = h("rho");
      const bool coasts = h("momentum") > 0, centered = name.find("centered") == 0;
      const double square = slot(0) = rho * slot(0) + (1 - rho) * g * g;
      const double mean = centered ? slot(1 + coasts) = rho * slot(1 + coasts) + (1 - rho) * g : 0;
      const double move = rate * g / std::sqrt(square - mean * mean + h("epsilon"));
      w -= coasts ? slot(1) = h("momentum") * slot(1) + move : move;
    } else if (name == "adadelta") {
      slot(0) = h("rho") * slot(0) + (1 - h("rho")) * g * g;
      const double move = g * std::sqrt((slot(1) + h("epsilon")) / (slot(0) + h("epsilon")));
      slot(1) = h("rho") * slot(1) + (1 - h("rho")) * move * move;
      w -= rate * move;
    } else if (name == "adamax") {
      const double b1 = h("beta_1"), m = slot(0) = b1 * slot(0) + (1 - b1) * g;
      const double u = slot(1) = std::max(h("beta_2") * slot(1), std::abs(g));
      w -= rate * m / ((1 - std::pow(b1, step)) * (u + h("epsilon")));
    } else if (name == "nadam") {
      const double b1 = h("beta_1"), b2 = h("beta_2");
      const auto u = [&](int64_t t) { return b1 * (1 - 0.5 * std::pow(0.96, t)); };
      double product = 1;
      for (int64_t t = 1; t <= step; ++t) product *= u(t);
      const double m = slot(0) = b1 * slot(0) + (1 - b1) * g;
      const double v = slot(1) = b2 * slot(1) + (1 - b2) * g * g;
      const double ahead =
          u(step + 1) * m / (1 - product * u(step + 1)) + (1 - u(step)) * g / (1 - product);
      w -= rate * ahead / (std::sqrt(v / (1 - std::pow(b2, step))) + h("epsilon"));
    } else if (name == "lion") {
      const double blend = h("beta_1") * slot(0) + (1 - h("beta_1")) * g;
      w -= rate * ((blend > 0) - (blend < 0));
      slot(0) = h("beta_2") * slot(0) + (1 - h("beta_2")) * g;
    }
  }
}

}  // namespace mxrec::testing
