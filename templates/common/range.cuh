// Ranges of keys or tokens.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge {

/// Half-open.
struct Range {
  int begin;
  int end;

  HF_INLINE int size() const { return end - begin; }
  HF_INLINE bool holds(int index) const { return begin <= index && index < end; }
};

/// The part of a range that lies in [0, size), with end >= begin.
HF_INLINE Range within(Range range, int size) {
  const int begin = clamped(range.begin, 0, size);
  return {begin, clamped(range.end, begin, size)};
}

}  // namespace hotforge
