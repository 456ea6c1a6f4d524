#include "cc/core/table/key_sampler.h"

#include <algorithm>
#include <numeric>

namespace mxrec {
namespace {

// Returns the child that holds `offset`, and makes the offset one within that child.
template <class T>
int64_t Descend(const T* children, int64_t count, double& offset) {
  int64_t last = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (children[i] <= 0) continue;
    if (offset < children[i]) return i;
    offset -= children[last = i];
  }
  offset = children[last];  // Rounding has left it past the end.
  return last;
}

}  // namespace

void KeySampler::Note(RowList list) {
  if (noted_.size() + list.count > noted_.capacity()) Clear();
  if (levels_.empty()) return;
  std::copy_if(list.rows, list.rows + list.count, std::back_inserter(noted_),
               [](Row row) { return row < kLeftOut; });
}

void KeySampler::Refresh(int64_t end, const FunctionRef<float(Row)>& weight) try {
  const auto parents_of = [](int64_t count) { return count / kChildren + 1; };
  if (levels_.empty()) {
    weights_.assign(parents_of(end) * kChildren, 0);
    noted_.resize(parents_of(end));
    std::iota(noted_.begin(), noted_.end(), 0);
    for (int64_t row = 0; row < end; ++row) weights_[row] = weight(row);
  } else {
    weights_.resize(parents_of(end) * kChildren);
    for (Row& row : noted_) {
      weights_[row] = weight(row);
      row /= kChildren;
    }
    // A level that the table's growth adds must take in the old root.
    noted_.push_back(0);
  }
  // From here on, `noted_` has the nodes of one level that are to be summed.
  std::vector<bool> seen;
  for (size_t level = 0, count = parents_of(end);; ++level, count = parents_of(count - 1)) {
    if (level == levels_.size()) levels_.emplace_back();
    levels_[level].resize(parents_of(count - 1) * kChildren);
    seen.assign(count, false);
    size_t kept = 0;
    for (const Row node : noted_) {
      if (seen[node]) continue;
      seen[node] = true;
      const auto sum = [&](const auto& below) {
        return std::accumulate(&below[node * kChildren], &below[node * kChildren] + kChildren, 0.0);
      };
      levels_[level][node] = level == 0 ? sum(weights_) : sum(levels_[level - 1]);
      noted_[kept++] = node / kChildren;
    }
    noted_.resize(kept);
    if (count == 1) break;
  }
  noted_.clear();
  // Past a quarter of the rows, it is as quick to go over all.
  if (static_cast<int64_t>(noted_.capacity()) < end / 4 + 1024) noted_.reserve(end / 2 + 1024);
} catch (...) {
  Clear();
  throw;
}

Row KeySampler::Find(double share) const {
  double offset = share * total();
  int64_t node = 0;
  for (size_t level = levels_.size() - 1; level-- > 0;) {
    node = node * kChildren + Descend(&levels_[level][node * kChildren], kChildren, offset);
  }
  return node * kChildren + Descend(&weights_[node * kChildren], kChildren, offset);
}

int64_t KeySampler::bytes() const {
  int64_t bytes = weights_.size() * sizeof(float) + noted_.capacity() * sizeof(Row);
  for (const std::vector<double>& level : levels_) bytes += level.size() * sizeof(double);
  return bytes;
}

}  // namespace mxrec
