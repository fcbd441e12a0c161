// The integer products. It is compiled once for each instruction set, and again for each one's dot product
// (build_hook.py).
#include "int4.h"
#include "int8.h"

namespace tercet {
namespace {

template <typename Products>
int64_t RoundedRowSize(int64_t depth) {
  return depth / Products::Block::kSize * (sizeof(typename Products::Block) / sizeof(float));
}

template <typename Products>
void MultiplyRounded(const MatmulJob& job, const MatmulTask& task) {
  const int64_t word_rows = job.weight.depth / Products::kWordDepth, num_tiles = task.end_tile - task.first_tile;
  const auto multiply_tile = [&](int64_t column, int64_t tile, int64_t num_rows, const float* x, PanelRow* sums) {
    const CodePanel panel(job.weight, column);
    const Prefetch prefetch = PlanPrefetch(job, panel.codes(), word_rows * kWordRowBytes, word_rows, tile, num_tiles);
    const auto* blocks = reinterpret_cast<const typename Products::Block*>(x);
    Products::MultiplyTile(blocks, num_rows, panel, job.weight.groups.count, prefetch, sums);
  };
  MultiplyPanels<Products::kTileRows>(job, task, multiply_tile);
}

template <typename Products>
void UnpackIntegerRow(const Weight& weight, int64_t row, float* out) {
  const int64_t column = row % kPanelWidth;
  const CodePanel panel(weight, row - column);
  const uint8_t* words = panel.codes() + column * sizeof(uint32_t);
  for (int64_t group = 0; group < weight.groups.count; ++group) {
    const float scale = ColumnOf(panel.Scales(group), column);
    const float offset = weight.code == Code::kInt4 ? ColumnOf(panel.Offsets(group), column) : 0;
    for (int64_t k = 0; k < panel.group_size(); k += Products::kWordDepth, words += kWordRowBytes) {
      const uint32_t word = LoadBits<uint32_t>(words);
      for (int j = 0; j < Products::kWordDepth; ++j) *out++ = (Products::CodeAt(word, j) - offset) * scale;
    }
  }
}

template <typename Products>
constexpr MatmulKernels KernelsOf(FewRows few = {}) {
  return {.max_tile_rows = Products::kTileRows,
          .packed_row_size = RoundedRowSize<Products>,
          .pack_tile = PackRoundedTile<typename Products::Block>,
          .multiply = MultiplyRounded<Products>,
          .few = few,
          .unpack_row = UnpackIntegerRow<Products>};
}

}  // namespace

const IntegerKernels TERCET_TABLE = {
    .int8 = KernelsOf<Int8Products>({Int8Products::kMaxStreamedRows, Int8Products::MultiplyFew}),
    .int4 = KernelsOf<Int4Products>(),
};

}  // namespace tercet
