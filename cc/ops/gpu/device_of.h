#pragma once

#include <memory>

#include "cc/core/cuda/device.h"
#include "tensorflow/core/framework/device_base.h"

namespace mxrec {

// The compute stream and the allocator of one of TensorFlow's GPUs. While anything holds the
// result, every call for that GPU gives the same.
std::shared_ptr<gpu::Device> DeviceOf(tensorflow::DeviceBase& device);

}  // namespace mxrec
