// Moves vectors between registers, where they are float32, and memory, where they have any dtype.
#pragma once

#include <type_traits>

#include "../kernels.h"
#include "vector.h"

namespace tercet {
namespace {

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};

// Calls `body` with a value of the C++ type that stores `dtype`.
template <typename Body>
TERCET_INLINE void WithType(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kFloat16:
      return body(Float16{});
    case Dtype::kBfloat16:
      return body(Bfloat16{});
  }
}

// Calls `body` with `count`, from 1 to kMax, as a compile-time constant.
template <int kMax, typename Body>
TERCET_INLINE void WithCount(int64_t count, Body body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return WithCount<kMax - 1>(count, body);
  }
  body(std::integral_constant<int, kMax>{});
}

constexpr int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t Most(int64_t a, int64_t b) { return a > b ? a : b; }

template <typename V>
TERCET_INLINE V LoadBits(const void* from) {
  V bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits;
}

TERCET_INLINE Vec Load(const float* from) { return LoadBits<Vec>(from); }
TERCET_INLINE Vec Load(const Float16* from) { return FromFloat16(LoadBits<Halves>(from)); }
TERCET_INLINE Vec Load(const Bfloat16* from) {
  return Vec(__builtin_convertvector(LoadBits<Halves>(from), Words) << 16);
}

// NaN passes through.
TERCET_INLINE Vec Clamp(Vec x, float low, float high) {
  x = x < low ? Splat(low) : x;
  return x > high ? Splat(high) : x;
}

TERCET_INLINE void Store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

// The narrow stores round to nearest even, and saturate.
TERCET_INLINE void Store(Float16* to, Vec x) {
  const Halves bits = ToFloat16(Clamp(x, -65504.0f, 65504.0f));
  std::memcpy(to, &bits, sizeof bits);
}

TERCET_INLINE void Store(Bfloat16* to, Vec x) {
  const Words wide = Words(Clamp(x, -0x1.fep127f, 0x1.fep127f));
  const Words rounded = x != x ? wide | 0x400000 : wide + 0x7fff + (wide >> 16 & 1);
  const Halves bits = __builtin_convertvector(rounded >> 16, Halves);
  std::memcpy(to, &bits, sizeof bits);
}

// Reads no more than `count` elements, and fills the other lanes with zeros.
template <typename T>
TERCET_INLINE Vec LoadUpTo(const T* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return Load(padded);
}

template <typename T>
TERCET_INLINE void StoreUpTo(T* to, Vec x, int64_t count) {
  if (count >= kLanes) return Store(to, x);
  T padded[kLanes];
  Store(padded, x);
  if (count > 0) std::memcpy(to, padded, count * sizeof(T));
}

}  // namespace
}  // namespace tercet
