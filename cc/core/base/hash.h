#pragma once

#include <cstdint>

#include "cc/core/base/host_device.h"

namespace mxrec {

// A bijection in which each input bit affects each output bit (the SplitMix64 constants).
// Initial values are defined through it, so it must never change.
MXREC_HOST_DEVICE constexpr uint64_t Mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// 24 random bits for one column of a stream, the last of them set. It must never change either.
MXREC_HOT inline int32_t OddBitsAt(uint64_t stream, uint32_t column) {
  uint32_t x = static_cast<uint32_t>(stream) + column * 0x9e3779b9u;
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = ((x ^ (x >> 13)) + static_cast<uint32_t>(stream >> 32)) * 0xc2b2ae35u;
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  return (x >> 8) | 1;
}

// Random, for hash tables: no set of keys is then slow in every run. No result may depend on it.
uint64_t NewSalt();

}  // namespace mxrec
