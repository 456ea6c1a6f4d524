#pragma once

#include <cstdint>

namespace mxrec {

// A bijection in which each input bit affects each output bit (the SplitMix64 constants).
// Initial values are defined through it, so it must never change.
constexpr uint64_t Mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Random, for hash tables: no set of keys is then slow in every run. No result may depend on it.
uint64_t NewSalt();

}  // namespace mxrec
