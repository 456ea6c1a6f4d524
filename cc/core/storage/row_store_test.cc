#include "cc/core/storage/row_store.h"

#include <algorithm>
#include <map>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

Row Insert(RowStore& store, int64_t key) {
  Row row;
  store.Insert(&key, 1, &row, {});
  return row;
}

TEST(RowStoreTest, ANewStoreNumbersItsRowsInOrder) {
  RowStore store(1, 0);
  for (Row row = 0; row < 100; ++row) ASSERT_EQ(Insert(store, -7 * int64_t{row}), row);
}

TEST(RowStoreTest, FreedRowsAreReusedBeforeTheStoreGrows) {
  RowStore store(4, 1);
  for (int64_t key = 0; key < 10; ++key) Insert(store, key);
  const int64_t bytes = store.bytes();
  ASSERT_TRUE(store.Erase(3) && store.Erase(8));
  ASSERT_TRUE(!store.Erase(3) && !store.IsLive(3) && !store.IsLive(8));
  std::vector<Row> reused = {Insert(store, INT64_MIN), Insert(store, kNoRow)};
  std::sort(reused.begin(), reused.end());
  ASSERT_EQ(reused, std::vector<Row>({3, 8}));
  ASSERT_EQ(store.bytes(), bytes);
  ASSERT_EQ(Insert(store, 20), 10);
  ASSERT_GT(store.bytes(), bytes);
}

TEST(RowStoreTest, ARowKeepsItsNumberAddressAndContentsUntilItIsErased) {
  // Wide enough for the rows to fill several slabs.
  constexpr int kFloats = 20000;
  struct Stored {
    Row row;
    float* floats;
  };
  RowStore store(kFloats, 2);
  std::map<int64_t, Stored> model;
  Random random(1);
  size_t most = 0;
  for (int i = 0; i < 20000; ++i) {
    const int64_t key = random.Below(2500) - 1000;
    if (model.count(key) == 0) {
      const Row row = Insert(store, key);
      float* const floats = store.memory().Floats(row);
      floats[0] = floats[kFloats - 1] = store.memory().Scalars(row)[0] =
          store.memory().Scalars(row)[1] = key;
      model[key] = {row, floats};
    } else if (random.OneIn(2)) {
      ASSERT_TRUE(store.Erase(key));
      model.erase(key);
    }
    most = std::max(most, model.size());
  }
  ASSERT_EQ(store.size(), model.size());
  ASSERT_EQ(store.end(), most);
  int64_t live = 0;
  for (Row row = 0; row < store.end(); ++row) live += store.IsLive(row);
  ASSERT_EQ(live, store.size());
  for (const auto& [key, stored] : model) {
    ASSERT_EQ(store.index().Find(key), stored.row);
    ASSERT_EQ(store.Key(stored.row), key);
    ASSERT_TRUE(store.IsLive(stored.row) && store.memory().Floats(stored.row) == stored.floats);
    const float* const scalars = store.memory().Scalars(stored.row);
    ASSERT_EQ((std::vector{stored.floats[0], stored.floats[kFloats - 1], scalars[0], scalars[1]}),
              std::vector<float>(4, key));
  }
}

}  // namespace
}  // namespace mxrec::testing
