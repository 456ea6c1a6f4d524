#include "cc/core/pooling/matrix_bag.h"

#include <algorithm>
#include <vector>

#include "cc/core/pooling/row_groups.h"

namespace mxrec {

template <class A>
void MatrixGradient(const BagGradient<A>& gradient, int64_t rows, int dim, bool by_frequency,
                    const std::function<RowSlices<A>(int64_t)>& allocate, const Workers& workers) {
  const std::vector<BagGradient<A>> gradients = {gradient};
  RowGroups<A> groups(gradients, dim, rows, workers);
  std::vector<Runs<A>> parts(groups.parts());
  workers.For(parts.size(), [&](int64_t part) { parts[part] = groups.Sort(part); });

  std::vector<int64_t> starts = {0};
  for (const Runs<A>& runs : parts) starts.push_back(starts.back() + runs.count);
  const RowSlices<A> out = allocate(starts.back());
  const auto merge = std::get<MergeKernel<A>>(ActiveKernels().merge);
  workers.For(parts.size(), [&](int64_t part) {
    const Runs<A>& runs = parts[part];
    A* const values = out.values + starts[part] * dim;
    if (dim > 0) merge(runs, values);
    for (int64_t r = 0; r < runs.count; ++r) {
      out.rows[starts[part] + r] = runs.runs[r].row;
      const A occurrences = runs.runs[r + 1].index - runs.runs[r].index;
      if (!by_frequency || occurrences == 1) continue;
      for (int d = 0; d < dim; ++d) values[r * dim + d] /= occurrences;
    }
  });
}

template void MatrixGradient(const BagGradient<float>&, int64_t, int, bool,
                             const std::function<RowSlices<float>(int64_t)>&, const Workers&);
template void MatrixGradient(const BagGradient<double>&, int64_t, int, bool,
                             const std::function<RowSlices<double>(int64_t)>&, const Workers&);

void DescribeBags(const Bags& bags, const Row* rows, const int32_t* winners, int dim,
                  int64_t* bag_of_id, int64_t* bag_sizes, int64_t* winning_rows) {
  for (int64_t bag = 0; bag < bags.count(); ++bag) {
    const int64_t begin = bags.Start(bag), end = bags.Start(bag + 1);
    std::fill(bag_of_id + begin, bag_of_id + end, bag);
    bag_sizes[bag] = CountKept(rows + begin, end - begin);
  }
  for (int64_t i = 0; winners != nullptr && i < bags.count() * dim; ++i) {
    winning_rows[i] = WinningRow(rows, bags.ids(), winners[i]);
  }
}

}  // namespace mxrec
