// A Device that runs each kernel's threads in a loop on the CPU, to test the kernels without a GPU.
#pragma once

#include "cc/core/cuda/device.h"

namespace mxrec::gpu {

// A kernel whose threads depend on each other gives different results in the two orders.
enum class ThreadOrder { kUp, kDown };

std::unique_ptr<Device> EmulateDevice(ThreadOrder order, Allocator allocate);

}  // namespace mxrec::gpu
