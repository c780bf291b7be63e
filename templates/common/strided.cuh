// Finding rows in tensors whose lengths and offsets only the device knows.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge {

/// A view of [outer, row, head, depth] with strides in bytes. Outer is the sequence, slot or page.
struct Strided {
  char* data;
  i64 outer;
  i64 row;
  i64 head;

  HF_INLINE char* at(int outer_index, int row_index, int head_index) const {
    return data + outer_index * outer + row_index * row + head_index * head;
  }
};

/// What an e4m3 cache's values are multiplied by. Strides are in elements.
struct Descale {
  const float* data;
  i64 batch;
  i64 head;

  HF_INLINE float at(int batch_index, int kv_head) const {
    return data != nullptr ? data[batch_index * batch + kv_head * head] : 1.0F;
  }
};

/// Device-side lengths, offsets and slots are clamped to their tensors, so a wrong one cannot make a kernel
/// touch other memory. Values are unsigned as well as signed; those from 2^31 up count as negative.
HF_INLINE int bounded(u32 value, int limit) { return clamped(static_cast<int>(value), 0, limit); }

/// By bisection, the last of `count` indices whose rising `start(index)` is at most `value`; or else 0.
template <class T, class Start>
HF_INLINE T last_at_most(T count, T value, Start start) {
  T low = 0;
  for (T end = count; end - low > 1;) {
    const T middle = (low + end) / 2;
    if (start(middle) <= value) {
      low = middle;
    } else {
      end = middle;
    }
  }
  return low;
}

}  // namespace hotforge
