#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cc/core/storage/key_index.h"

namespace mxrec {

// A table's padding: one `index` that stands for no id at all, `keys` whose rows are never trained,
// and, with `masks_zero`, the key 0, which is an ordinary one except that bags leave it out.
class Padding {
 public:
  Padding(std::optional<int64_t> index, const std::vector<int64_t>& keys, bool masks_zero)
      : index_(index), masks_zero_(masks_zero) {
    if (!keys.empty()) keys_ = std::make_unique<KeyIndex>();
    for (const int64_t key : keys) {
      if (!IsPaddingKey(key)) keys_->Insert(key, 0);
    }
  }

  bool any() const { return index_ || keys_ || masks_zero_; }
  bool any_keys() const { return keys_ != nullptr; }
  int64_t key_count() const { return keys_ ? keys_->size() : 0; }

  bool IsPaddingIdx(int64_t key) const { return key == index_; }
  bool IsPaddingKey(int64_t key) const { return keys_ && keys_->Find(key) != kNoRow; }
  bool TakesNoGradient(int64_t key) const { return IsPaddingIdx(key) || IsPaddingKey(key); }
  // A padding key reads its row only where it is not pooled.
  bool IsUnread(int64_t key, bool pooled) const {
    return IsPaddingIdx(key) || (pooled && (IsPaddingKey(key) || (masks_zero_ && key == 0)));
  }

 private:
  std::optional<int64_t> index_;
  bool masks_zero_;
  std::unique_ptr<KeyIndex> keys_;
};

}  // namespace mxrec
