#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace mxrec {

// A longer string is refused. No id needs more, and a table could not bound its memory.
inline constexpr int64_t kMostStringBytes = 1 << 20;

// Keys with their strings, as they are saved: in no order, and with the strings end to end.
struct KeyStrings {
  // Does nothing if `text` is none (see row_strings.h).
  void Add(int64_t key, std::string_view text) {
    if (text.data() == nullptr) return;
    keys.push_back(key);
    lengths.push_back(text.size());
    bytes += text;
  }

  int64_t stored_bytes() const { return 2 * sizeof(int64_t) * keys.size() + bytes.size(); }

  bool IsSound() const {
    uint64_t total = 0;
    for (const int64_t length : lengths) {
      if (length < 0 || length > kMostStringBytes) return false;
      total += length;
    }
    return keys.size() == lengths.size() && total == bytes.size();
  }

  // Calls visit(key, text) for each. They must be sound.
  template <class Visit>
  void ForEach(Visit visit) const {
    const char* next = bytes.data();
    for (size_t i = 0; i < keys.size(); next += lengths[i++]) {
      visit(keys[i], std::string_view(next, lengths[i]));
    }
  }

  std::vector<int64_t> keys, lengths;
  std::string bytes;
};

}  // namespace mxrec
