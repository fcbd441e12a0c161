// Reads one panel of a quantized weight.
#pragma once

#include "matmul.h"

namespace tercet {
namespace {

// Calls `body` with `code` as a compile-time constant.
template <typename Body>
TERCET_INLINE void WithCode(Code code, Body body) {
  switch (code) {
    case Code::kInt8:
      return body(std::integral_constant<Code, Code::kInt8>{});
    case Code::kFloat8:
      return body(std::integral_constant<Code, Code::kFloat8>{});
    case Code::kInt4:
      return body(std::integral_constant<Code, Code::kInt4>{});
    case Code::kFloat4:
      return body(std::integral_constant<Code, Code::kFloat4>{});
    case Code::kNone:
      return;
  }
}

// The last place of this number is an eighth. So after a small number is added, its low bits count the eighths.
constexpr float kEighthsCarrier = 0x1p23f / kZeroPointSteps;

// The integer products read a panel as rows of 32-bit words, one word for each column.
constexpr int64_t kWordRowBytes = kPanelWidth * sizeof(uint32_t);
constexpr int64_t kNearBytes = 1024;  // Codes go on to the first-level cache when they are so near.

// Called for each such row as it is read.
TERCET_INLINE void PrefetchWordRow(const uint8_t* row, Prefetch& prefetch) {
  TERCET_UNROLL for (int64_t offset = 0; offset < kWordRowBytes; offset += kLineBytes) {
    const uintptr_t far = prefetch.address + uint64_t(prefetch.stride) * offset / kWordRowBytes;
    __builtin_prefetch(reinterpret_cast<const void*>(far), 0, kToSecondLevel);
    __builtin_prefetch(row + offset + kNearBytes + prefetch.lead);
  }
  prefetch.address += prefetch.stride;
}

class CodePanel {
 public:
  CodePanel() = default;
  CodePanel(const Weight& weight, int64_t column)
      : group_size_(weight.groups.size),
        row_bytes_(kPanelWidth * BitsOf(weight.code) / 8),
        codes_(static_cast<const uint8_t*>(weight.panels) + column / kPanelWidth * weight.depth * row_bytes_),
        scale_dtype_(weight.groups.scale_dtype),
        scales_(static_cast<const char*>(weight.groups.scales) +
                column * weight.groups.count * SizeOf(scale_dtype_)),
        zeros_(weight.groups.zeros ? weight.groups.zeros + column * weight.groups.count : nullptr) {}

  int64_t group_size() const { return group_size_; }
  int64_t row_bytes() const { return row_bytes_; }
  const uint8_t* codes() const { return codes_; }

  TERCET_INLINE PanelRow Scales(int64_t group) const {
    PanelRow scales = {};
    WithType(scale_dtype_, [&]<typename T>(T) __attribute__((always_inline)) {
      const T* own = reinterpret_cast<const T*>(scales_) + group * kPanelWidth;
      __builtin_prefetch(own + kGroupsAhead * kPanelWidth);
      scales = {Load(own), Load(own + kLanes)};
    });
    return scales;
  }

  // What is to be taken from a 4-bit integer as it is stored, which is with 8 added.
  TERCET_INLINE PanelRow Offsets(int64_t group) const {
    if (!zeros_) return {Splat(8), Splat(8)};
    const int8_t* own = zeros_ + group * kPanelWidth;
    __builtin_prefetch(own + kGroupsAhead * kPanelWidth);
    const Vec unit = Splat(1.0f / kZeroPointSteps);
    return {Fma(FromInt8(LoadBits<Bytes>(own)), unit, Splat(8)),
            Fma(FromInt8(LoadBits<Bytes>(own + kLanes)), unit, Splat(8))};
  }

  // Reads several panels of one weight in turns. Calls body(i, k, j, panel i's weights at depth k + j) in order
  // of depth, where j < kRunDepth, and k is a multiple of that.
  template <Code kCode, int kCount, bool kReadsAhead, typename Body>
  static TERCET_INLINE void ForEachRow(const CodePanel* panels, int64_t first, int64_t end, Body body) {
    constexpr int64_t kRunBytes = kRunDepth * kPanelWidth * BitsOf(kCode) / 8;
    const int64_t group_size = panels->group_size_;
    const uint8_t* runs[kCount];
    TERCET_UNROLL for (int i = 0; i < kCount; ++i) runs[i] = panels[i].codes_ + first / kRunDepth * kRunBytes;
    for (int64_t k = first, group = uint32_t(first) / uint32_t(group_size); k < end; ++group) {
      PanelRow scales[kCount], offsets[kCount] = {};
      TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
        scales[i] = panels[i].Scales(group);
        if constexpr (kCode == Code::kFloat8) scales[i] = {scales[i].left * kE4m3Unit, scales[i].right * kE4m3Unit};
        if constexpr (kCode == Code::kInt4) {
          offsets[i] = panels[i].Offsets(group);
          offsets[i] = {offsets[i].left + kEighthsCarrier, offsets[i].right + kEighthsCarrier};
        }
      }
      for (const int64_t stop = Least(end, (group + 1) * group_size); k < stop; k += kRunDepth) {
        TERCET_UNROLL for (int i = 0; kReadsAhead && i < kCount; ++i) ReadAhead<kRunBytes>(runs[i]);
        TERCET_UNROLL for (int j = 0; j < kRunDepth; ++j) {
          TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
            body(i, k, j,
                 PanelRow{Decode<kCode>(runs[i], j, 0, offsets[i].left) * scales[i].left,
                          Decode<kCode>(runs[i], j, kLanes, offsets[i].right) * scales[i].right});
          }
        }
        TERCET_UNROLL for (int i = 0; i < kCount; ++i) runs[i] += kRunBytes;
      }
    }
  }

  // For a pass that is bound by memory.
  template <int64_t kBytes>
  static TERCET_INLINE void ReadAhead(const uint8_t* from) {
    TERCET_UNROLL for (int64_t line = 0; line < kBytes; line += kLineBytes) {
      __builtin_prefetch(from + line + kStreamAheadBytes, 0, kToSecondLevel);
      __builtin_prefetch(from + line + kNearBytes);
    }
  }

  // The codes at depth j of a run, from column `lane` on, less `offset` but not yet scaled.
  template <Code kCode>
  static TERCET_INLINE Vec Decode(const uint8_t* run, int j, int lane, Vec offset) {
    if constexpr (BitsOf(kCode) == 8) {
      const Bytes bytes = LoadBits<Bytes>(run + j * kPanelWidth + lane);
      return kCode == Code::kInt8 ? FromInt8(bytes) : FromFloat16(E4m3InUnits(bytes));
    } else {
      const Words words = LoadBits<Words>(run + 4 * lane);
      const int shift = j % 4 * 8 + j / 4 * 4;
      if constexpr (kCode == Code::kFloat4) return FromFloat4(words >> shift);
      const Words eighths = (shift ? words >> (shift - 3) : words << 3) & 0x78;
      return Vec(eighths | Words(Splat(kEighthsCarrier))) - offset;
    }
  }

 private:
  static constexpr int64_t kGroupsAhead = 12;

  int64_t group_size_, row_bytes_;
  const uint8_t* codes_;
  Dtype scale_dtype_;
  const char* scales_;
  const int8_t* zeros_;
};

}  // namespace
}  // namespace tercet
