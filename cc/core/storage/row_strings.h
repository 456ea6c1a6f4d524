#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

#include "cc/core/bags/bags.h"

namespace mxrec {

// The string that a row's key was hashed from, for those rows that have one. Here and wherever
// strings stand beside keys, a view whose data() is null says that there is none.
class RowStrings {
 public:
  bool Has(Row row) const { return row < strings_.size() && strings_[row]; }
  std::string_view operator[](Row row) const {
    if (!Has(row)) return {};
    uint32_t length;
    std::memcpy(&length, strings_[row].get(), sizeof length);
    return {strings_[row].get() + sizeof length, length};
  }

  // The row must have none. If this throws, it still has none.
  void Put(Row row, std::string_view text) {
    if (row >= strings_.size()) strings_.resize(size_t{row} + 1);
    const uint32_t length = text.size();
    strings_[row].reset(new char[sizeof length + length]);
    std::memcpy(strings_[row].get(), &length, sizeof length);
    std::memcpy(strings_[row].get() + sizeof length, text.data(), length);
    heap_bytes_ += HeapBytes(length);
  }

  void Erase(Row row) {
    if (!Has(row)) return;
    heap_bytes_ -= HeapBytes((*this)[row].size());
    strings_[row].reset();
  }

  // `to` is the lower row, and has none.
  void Move(Row from, Row to) {
    if (Has(from)) strings_[to] = std::move(strings_[from]);
  }
  // No row from `rows` on may have one.
  void Truncate(size_t rows) {
    strings_.resize(std::min(rows, strings_.size()));
    strings_.shrink_to_fit();
  }

  int64_t bytes() const { return heap_bytes_ + strings_.size() * sizeof(strings_[0]); }

 private:
  // As glibc lays out a block: a word of its own, in steps of 16 bytes, and at least 32.
  static int64_t HeapBytes(int64_t length) {
    return std::max<int64_t>((length + sizeof(uint32_t) + 8 + 15) / 16 * 16, 32);
  }

  std::vector<std::unique_ptr<char[]>> strings_;  // each is a length and then its bytes
  int64_t heap_bytes_ = 0;
};

}  // namespace mxrec
