#include "cc/core/training/gradient_norm.h"

#include <algorithm>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/kernels/kernels.h"
#include "cc/core/pooling/row_groups.h"

namespace mxrec {

double SquaredNormByKey(const Table& table, const std::vector<KeyGradient>& lookups,
                        const Workers& workers) {
  const int64_t ids = CheckedIdCount(CountIds(lookups));
  const Buffer<int64_t> keys = Uninitialized<int64_t>(ids), distinct = Uninitialized<int64_t>(ids);
  int64_t* end = keys.get();
  for (const KeyGradient& lookup : lookups) end = std::copy_n(lookup.keys, lookup.ids(), end);
  const Buffer<Row> numbers = Uninitialized<Row>(ids);
  const int64_t count = NumberKeys(keys.get(), ids, numbers.get(), distinct.get(), workers);

  std::vector<BagGradient<float>> gradients;
  Row* own = numbers.get();
  for (const KeyGradient& lookup : lookups) {
    for (int64_t i = 0; table.padding().any() && i < lookup.ids(); ++i) {
      if (lookup.gradient.rows[i] == kLeftOut || table.padding().TakesNoGradient(lookup.keys[i])) {
        own[i] = kLeftOut;
      }
    }
    gradients.emplace_back(lookup.gradient).rows = std::exchange(own, own + lookup.ids());
  }

  RowGroups<float> groups(gradients, table.dim(), count, workers, workers.tasks());
  SquareSum total;
  workers.For(groups.parts(), [&](int64_t part) { total.Add({groups.Sort(part)}); });
  return total.value();
}

}  // namespace mxrec
