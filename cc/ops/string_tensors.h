#pragma once

#include <string_view>
#include <vector>

#include "cc/core/table/table.h"
#include "cc/ops/kernel.h"

namespace mxrec {

// Views of a tensor's strings. Throws if one is too long for the table to keep.
inline std::vector<std::string_view> StringsFor(const Table& table, const tf::Tensor& tensor) {
  std::vector<std::string_view> views(tensor.NumElements());
  const tf::tstring* const strings = Data<tf::tstring>(tensor);
  for (size_t i = 0; i < views.size(); ++i) {
    views[i] = {strings[i].data(), strings[i].size()};
    if (views[i].size() <= kMostStringBytes) continue;
    FailInvalid("Table '", table.name(), "' keeps strings of up to ", kMostStringBytes,
                " bytes, but was given one of ", views[i].size(),
                ". Shorten it with tf.strings.substr.");
  }
  return views;
}

}  // namespace mxrec
