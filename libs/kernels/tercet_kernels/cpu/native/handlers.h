// What the XLA handlers share. A handler checks every shape and index before it calls an operation.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "operations.h"
#include "xla/ffi/api/ffi.h"

namespace tercet {

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using ffi::Error;
using ffi::Result;
template <size_t kRank>
using Floats = ffi::Buffer<ffi::F32, kRank>;
template <size_t kRank>
using Ints = ffi::Buffer<ffi::S32, kRank>;

// Set once, before any handler is registered with XLA.
inline std::optional<Backend> backend;

struct NamedHandler {
  const char* name;
  XLA_FFI_Handler* call;
};

// Filled as the library loads. library.py registers them all.
inline std::vector<NamedHandler>& Handlers() {
  static std::vector<NamedHandler> handlers;
  return handlers;
}

// Defines the handler that Python calls as `library.target("name")`, from a function and the binding of its arguments.
#define TERCET_HANDLER(name, function, ...)                      \
  XLA_FFI_DEFINE_HANDLER(handle_##name, function, __VA_ARGS__); \
  [[maybe_unused]] const bool is_listed_##name = (Handlers().push_back({#name, handle_##name}), true)

template <typename Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(shape.begin(), shape.end(), dimensions.begin(), dimensions.end());
}

inline std::optional<Dtype> DtypeOf(const AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::F16:
      return Dtype::kFloat16;
    case ffi::BF16:
      return Dtype::kBfloat16;
    default:
      return std::nullopt;
  }
}

inline std::optional<Dtype> CacheDtypeOf(const AnyBuffer& cache) {
  if (cache.element_type() == ffi::F8E4M3FN) return Dtype::kE4m3;
  return cache.element_type() == ffi::F8E5M2 ? Dtype::kE5m2 : DtypeOf(cache);
}

inline Error CheckRange(const char* name, int64_t value, int64_t low, int64_t high) {
  if (low <= value && value <= high) return Error::Success();
  return Error::InvalidArgument(std::string(name) + " is " + std::to_string(value) + ", outside " +
                                std::to_string(low) + ".." + std::to_string(high));
}

#define TERCET_CHECK_RANGE(...) \
  if (Error error = CheckRange(__VA_ARGS__); error.failure()) return error

}  // namespace tercet
