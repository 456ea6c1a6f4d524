#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cc/core/storage/key_index.h"

namespace mxrec {

// A table's two kinds of padding: one `index` that stands for no id at all, and `keys` whose rows
// are never trained.
class Padding {
 public:
  Padding(std::optional<int64_t> index, const std::vector<int64_t>& keys) : index_(index) {
    if (!keys.empty()) keys_ = std::make_unique<KeyIndex>();
    for (const int64_t key : keys) {
      if (!IsPaddingKey(key)) keys_->Insert(key, 0);
    }
  }

  bool any() const { return index_ || keys_; }
  bool any_keys() const { return keys_ != nullptr; }

  bool IsPaddingIdx(int64_t key) const { return key == index_; }
  bool IsPaddingKey(int64_t key) const { return keys_ && keys_->Find(key) != kNoRow; }
  bool TakesNoGradient(int64_t key) const { return IsPaddingIdx(key) || IsPaddingKey(key); }
  // A padding key reads its row only where it is not pooled.
  bool IsUnread(int64_t key, bool pooled) const {
    return IsPaddingIdx(key) || (pooled && IsPaddingKey(key));
  }

 private:
  std::optional<int64_t> index_;
  std::unique_ptr<KeyIndex> keys_;
};

}  // namespace mxrec
