// Notices that a table's anchor was written to, by whatever op and with whatever value.
//
// The anchor stands for the table among a model's variables, so whoever writes to it means to
// change the rows, and has not. The watch keeps a reference to the variable's buffer. TensorFlow
// never writes to a buffer that is shared, so any write leaves the variable with another one.
//
// Every method is thread-safe, and does nothing before Start.
#pragma once

#include <mutex>

#include "tensorflow/core/framework/resource_var.h"

namespace mxrec {

class AnchorWatch {
 public:
  void Start(tensorflow::core::RefCountPtr<tensorflow::Var> variable);
  bool started() const;

  // Whether the anchor was written to since the last call. It then holds zeros again.
  bool WasWritten();
  // Makes every earlier read of the anchor stale. For when the rows change.
  void Renew();
  // Whether `value` was read from the anchor since the last Renew.
  bool IsCurrent(const tensorflow::Tensor& value) const;

 private:
  void PutZeros();

  mutable std::mutex mutex_;  // guards all that follows, and is taken before the variable's
  tensorflow::core::RefCountPtr<tensorflow::Var> variable_;
  tensorflow::Tensor zeros_;
};

}  // namespace mxrec
