// Compiled once for each instruction set, with TERCET_ISA as its name and TERCET_ISA_<name> defined.
#include "attention.h"
#include "float8.h"
#include "latent.h"
#include "low_rank.h"
#include "matmul.h"
#include "quantized.h"
#include "rowwise.h"

#if defined(TERCET_ISA_avx512) || defined(TERCET_ISA_avx2)
#include "compact.h"
#define TERCET_COMPACT_KERNELS {kMaxCompactRows, MultiplyFewCompact}, CompactPanel, MultiplyCompact, UnpackCompactRow
#else
#define TERCET_COMPACT_KERNELS
#endif

#define TERCET_QUOTE(name) #name
#define TERCET_NAME(isa) TERCET_QUOTE(isa)
#define TERCET_JOIN(prefix, name) prefix##name
#define TERCET_TABLE(isa) TERCET_JOIN(kernels_, isa)

namespace tercet {

const Kernels TERCET_TABLE(TERCET_ISA) = {
    .name = TERCET_NAME(TERCET_ISA),
    .panel_width = kPanelWidth,
    .max_tile_rows = kMaxTileRows,
    .pack_tile = [](const MatmulJob& job, auto... rest) {
      (job.weight.rounds_input ? PackRoundedTile : PackTile)(job, rest...);
    },
    .multiply = [](const MatmulJob& job, auto... rest) {
      (job.weight.code == Code::kNone ? Multiply : MultiplyQuantized)(job, rest...);
    },
    .few_int8 = {1, MultiplyRowByInt8},
    .compact = {TERCET_COMPACT_KERNELS},
    .unpack_row = [](const Weight& weight, auto... rest) {
      (weight.code == Code::kNone ? UnpackRow : UnpackQuantizedRow)(weight, rest...);
    },
    .write_cache = WriteCache,
    .write_latent = WriteLatent,
    .expand_latents = ExpandLatents,
    .widen_span = WidenSpan,
    .prepare_query = PrepareQuery,
    .attend_span = AttendSpan,
    .merge_partial = MergePartial,
    .finish_partial = FinishPartial,
    .rms_norm = RmsNorm,
    .layer_norm = LayerNorm,
    .rotate = Rotate,
    .silu_and_mul = SiluAndMul,
    .add_low_rank = AddLowRankTile,
};

}  // namespace tercet
