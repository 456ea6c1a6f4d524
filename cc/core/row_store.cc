#include "cc/core/row_store.h"

namespace mxrec {

RowStore::RowStore(int floats, int scalars)
    : floats_(floats * sizeof(float)), scalars_(scalars * sizeof(float)), keys_(sizeof(int64_t)) {}

int64_t RowStore::bytes() const {
  return index_.bytes() + end() / 8 +
         end() * (floats_.item_bytes() + scalars_.item_bytes() + keys_.item_bytes());
}

Row RowStore::Insert(int64_t key) {
  if (first_free_ == kNoRow) {
    const Row fresh = end();
    for (SlabArray* array : {&floats_, &scalars_, &keys_}) array->Reserve(size_t{fresh} + 1);
    live_.push_back(false);
    *keys_.At<int64_t>(fresh) = kNoRow;
    first_free_ = fresh;
  }
  const Row row = first_free_;
  index_.Insert(key, row);
  first_free_ = std::exchange(*keys_.At<int64_t>(row), key);
  live_[row] = true;
  return row;
}

bool RowStore::Erase(int64_t key) {
  const Row row = index_.Erase(key);
  if (row == kNoRow) return false;
  live_[row] = false;
  *keys_.At<int64_t>(row) = std::exchange(first_free_, row);
  return true;
}

}  // namespace mxrec
