#pragma once

#include <sstream>
#include <string>
#include <type_traits>

namespace mxrec::testing {

// Joins its arguments into a string. An enum is written as its number.
template <class... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream out;
  out.precision(9);
  const auto write = [&out](const auto& part) {
    if constexpr (std::is_enum_v<std::decay_t<decltype(part)>>) {
      out << static_cast<int>(part);
    } else {
      out << part;
    }
  };
  (write(parts), ...);
  return out.str();
}

}  // namespace mxrec::testing
