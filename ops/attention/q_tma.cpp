#include "ops/attention/q_tma.h"

#include <algorithm>

#include "base/error.h"
#include "base/tensor.h"
#include "driver/context.h"
#include "driver/tensor_map.h"
#include "templates/common/portable.cuh"

namespace hotforge {
namespace attention {

QTmaLayout q_layout(const Tensor& q, const QTmaOptions& options) {
  const int size = size_of(q.dtype);
  const int rows = q.rank - 3;
  const auto columns = static_cast<std::uint32_t>(options.swizzle / size);
  const auto group = static_cast<std::uint32_t>(options.group);
  const auto bm = static_cast<std::uint32_t>(options.bm);

  QTmaLayout layout;
  layout.dims[0] = q.shape[rows + 2];
  layout.box[0] = columns;
  layout.rank = 1;
  layout.copy_bytes = options.swizzle;
  const auto add = [&](std::int64_t count, std::int64_t stride, std::uint32_t box) {
    // A dimension of size 1 may come with any stride, and TMA would refuse some.
    const std::int64_t bytes = stride * size;
    layout.byte_strides[layout.rank - 1] = count > 1 || (bytes > 0 && bytes % 16 == 0) ? bytes : 16;
    layout.dims[layout.rank] = count;
    layout.box[layout.rank++] = box;
    layout.copy_bytes *= static_cast<int>(box);
  };
  if (options.decoding || options.fuse_gqa) {
    add(group, q.strides[rows + 1], options.decoding ? std::max(group, 8U) : group);
    add(q.shape[rows + 1] / group, q.strides[rows + 1] * group, 1);
    add(q.shape[rows], q.strides[rows], options.decoding ? 1 : bm / group);
  } else {
    add(q.shape[rows + 1], q.strides[rows + 1], 1);
    add(q.shape[rows], q.strides[rows], bm);
  }
  if (q.rank == 4) add(q.shape[0], q.strides[0], 1);
  layout.copies_per_stage = static_cast<int>(ceil_div<std::uint64_t>(layout.dims[0], columns)) /
                            (options.decoding ? 1 : options.num_qk_stages);
  return layout;
}

void encode_q(const Tensor& q, const QTmaLayout& layout, void* map) {
  const int size = size_of(q.dtype);
  driver::encode({q.data, size, layout.rank, layout.dims, layout.byte_strides, layout.box,
                  static_cast<int>(layout.box[0]) * size},
                 map);
}

}  // namespace attention

QTmaLayout q_tma_layout(const Tensor& q, const QTmaOptions& options) {
  if ((q.rank != 3 && q.rank != 4) || size_of(q.dtype) > 4 ||
      *std::min_element(q.shape.begin(), q.shape.begin() + q.rank) < 1) {
    refuse(
        "q is {}; pass [rows, H, D] or [B, rows, H, D] with no empty dimension and elements of up to 4 bytes",
        describe(q));
  }
  expect_rows("q", q);
  Tensor strides_only = q;
  strides_only.data = nullptr;
  if (!rows_aligned(strides_only, 16))
    refuse("q is {} with a stride that is not a multiple of 16 bytes; pad its rows", describe(q));
  if (options.swizzle != 32 && options.swizzle != 64 && options.swizzle != 128) {
    refuse("swizzle is {}; use 32, 64 or 128", options.swizzle);
  }
  const std::int64_t heads = q.shape[q.rank - 2];
  if (options.group < 1 || options.group > 256 || heads % options.group != 0) {
    refuse("group is {}; use a divisor of q's {} heads, up to 256", options.group, heads);
  }
  if (!options.decoding) {
    const int fewest = options.fuse_gqa ? options.group : 1;
    if (options.bm < fewest || options.bm > 256) refuse("bm is {}; use {} to 256", options.bm, fewest);
    const auto copies = ceil_div<std::int64_t>(q.shape[q.rank - 1] * size_of(q.dtype), options.swizzle);
    if (options.num_qk_stages < 1 || copies % options.num_qk_stages != 0) {
      refuse("num_qk_stages is {}; use a divisor of the {} copies that a tile takes", options.num_qk_stages,
             copies);
    }
  }
  return attention::q_layout(q, options);
}

QTma q_tma(const Tensor& q, const QTmaOptions& options) {
  QTma result{.layout = q_tma_layout(q, options)};
  if (q.data == nullptr || !rows_aligned(q, 16))
    refuse("q starts at {}; pass device memory aligned to 16 bytes", q.data);
  const driver::Context& context =
      driver::Context::for_device(q.device >= 0 ? q.device : driver::device_of("q", q.data));
  if (context.gpu.arch < 90) {
    fail(ErrorKind::unavailable, "q is on {} ({}), which has no TMA; use SM90 or later", context.gpu.model,
         context.gpu.target());
  }
  const driver::ContextScope scope(context);
  attention::encode_q(q, result.layout, result.map.data());
  return result;
}

}  // namespace hotforge
