// The core reports a bad request by throwing Error; the ops turn it into a TensorFlow status.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace mxrec {

class Error : public std::runtime_error {
 public:
  enum class Code { kInvalidArgument, kResourceExhausted, kFailedPrecondition, kDataLoss };

  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(Error::Code code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

template <class... Parts>
[[noreturn]] void FailInvalid(const Parts&... parts) {
  Fail(Error::Code::kInvalidArgument, parts...);
}

}  // namespace mxrec
