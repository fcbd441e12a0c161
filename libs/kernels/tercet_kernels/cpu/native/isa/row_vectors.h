// Reads and writes the neighbouring vectors of a row.
#pragma once

#include "elements.h"

namespace tercet {
namespace {

// Unless they are whole there is one vector, which is cut short where the row ends, after `width` floats.
template <bool kIsWhole>
struct Vectors {
  int64_t width;

  TERCET_INLINE Vec Read(const float* first, int vector) const {
    return kIsWhole ? Load(first + vector * kLanes) : LoadUpTo(first, width);
  }
  TERCET_INLINE void Write(float* first, int vector, Vec x) const {
    kIsWhole ? Store(first + vector * kLanes, x) : StoreUpTo(first, x, width);
  }
};

}  // namespace
}  // namespace tercet
