#include "cc/core/testing/batch.h"

#include <numeric>

#include "cc/core/testing/text.h"

namespace mxrec::testing {
namespace {

Batch RandomBags(Random& random, int64_t bags, int64_t rows) {
  Batch batch{{}, {0}};
  for (int64_t bag = 0; bag < bags; ++bag) {
    // A long bag outruns the distance that kernels prefetch.
    const int64_t size = bag % 16 == 3 ? 17 + random.Below(24) : random.Below(5);
    for (int64_t i = 0; i < size; ++i)
      batch.ids.push_back(random.OneIn(4) ? 0 : random.Below(rows));
    batch.offsets.push_back(batch.size());
  }
  return batch;
}

}  // namespace

Batch Batch::Unpooled(std::vector<int64_t> ids) {
  std::vector<int64_t> offsets = KeyRange(0, ids.size() + 1);
  return {std::move(ids), std::move(offsets)};
}

std::vector<Row> Batch::Rows() const {
  std::vector<Row> rows;
  for (int64_t i = 0; i < size(); ++i) rows.push_back(IsPadding(i) ? kLeftOut : ids[i]);
  return rows;
}

std::string Batch::Describe() const {
  constexpr const char* kModes[] = {"sum", "mean", "sqrtn", "max"};
  return Text(kModes[static_cast<int>(mode)], " of ", size(), " ids in ", bags(), " bags",
              weights.empty() ? "" : ", weighted", padding ? ", padded" : "");
}

std::vector<int64_t> KeyRange(int64_t first, int64_t count) {
  std::vector<int64_t> keys(count);
  std::iota(keys.begin(), keys.end(), first);
  return keys;
}

std::vector<Batch> EveryKindOfBatch(Random& random, int64_t bags, int64_t rows) {
  std::vector<Batch> batches;
  for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kSqrtn, Mode::kMax}) {
    for (const bool weighted : {false, true}) {
      if (weighted && mode == Mode::kMax) continue;
      for (const bool padded : {false, true}) {
        Batch& batch = batches.emplace_back(RandomBags(random, bags, rows));
        batch.mode = mode;
        if (padded) batch.padding = 0;
        // Multiples of 3/8, so that a bag's weights cancel either exactly or not nearly.
        for (int64_t i = 0; weighted && i < batch.size(); ++i) {
          batch.weights.push_back((random.Below(7) - 2) * 0.375f);
        }
      }
    }
  }
  return batches;
}

}  // namespace mxrec::testing
