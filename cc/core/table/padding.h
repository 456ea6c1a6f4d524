#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cc/core/storage/key_index.h"

namespace mxrec {

// A table's two kinds of padding: one `index` that means nothing, and `keys` whose rows are frozen.
class Padding {
 public:
  Padding(std::optional<int64_t> index, const std::vector<int64_t>& keys) : index_(index) {
    if (!keys.empty()) keys_ = std::make_unique<KeyIndex>();
    for (const int64_t key : keys) {
      if (!IsFrozen(key)) keys_->Insert(key, 0);
    }
  }

  bool any() const { return index_ || keys_; }
  bool any_frozen() const { return keys_ != nullptr; }

  bool IsNothing(int64_t key) const { return key == index_; }
  bool IsFrozen(int64_t key) const { return keys_ && keys_->Find(key) != kNoRow; }
  bool TakesNoGradient(int64_t key) const { return IsNothing(key) || IsFrozen(key); }
  // A frozen key reads its row only where it is not pooled.
  bool IsUnread(int64_t key, bool pooled) const {
    return IsNothing(key) || (pooled && IsFrozen(key));
  }

 private:
  std::optional<int64_t> index_;
  std::unique_ptr<KeyIndex> keys_;
};

}  // namespace mxrec
