// A Mask as the kernels see it: a type that is compiled in, and words that are not.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>

#include "hotforge/mask.h"
#include "templates/common/portable.cuh"

namespace hotforge {
class SourceWriter;
}  // namespace hotforge

namespace hotforge::attention {

struct Sizes;

/// Refuses tensors that do not suit the call.
void check_mask(const Mask& mask, const Sizes& sizes, std::int64_t heads);

/// A hash of all that is compiled in.
std::uint64_t mask_digest(const Mask& mask);

/// The same, for people and cache keys: "(chunked&causal)".
std::string mask_text(const Mask& mask);

/// Writes up to kMaskWords run-time values, in the order that mask.cuh reads them.
void fill_mask_words(const Mask& mask, u64* words);

/// Declares the device type `Mask`, and its functors.
void write_mask(SourceWriter& writer, const Mask& mask);

/// The same expression with each simple mask replaced.
Mask transform(const Mask& mask, const std::function<Mask(const Mask::Node&)>& replace);
/// The same expression, whose tensors and functors have no memory.
Mask without_memory(const Mask& mask);
/// The simple mask that a node stands for.
Mask mask_of(const Mask::Node& node);

/// How far the mask's windows and chunks let a query see, as far as the host can tell.
struct Reach {
  /// Keys before and after the query's position; kUnbounded if any number.
  static constexpr int kUnbounded = 1 << 30;
  int left = kUnbounded;
  int right = kUnbounded;
  /// 0 if there are no chunks.
  int chunk = 0;

  /// The most keys that one query sees; 0 if that has no bound.
  [[nodiscard]] int span() const;
  /// The keys that a query at `position` sees among `keys`.
  [[nodiscard]] std::int64_t visible(std::int64_t position, std::int64_t keys) const;
};

Reach reach_of(const Mask& mask);

/// Folds the postfix expression: `leaf` makes a value of a simple mask, and `join` of a node and two values.
template <class T, class Leaf, class Join>
T fold(const Mask& mask, T unmasked, const Leaf& leaf, const Join& join) {
  std::array<T, Mask::kMaxParts> stack{std::move(unmasked)};
  std::size_t size = 0;
  for (const Mask::Node& node : mask.nodes()) {
    if (node.kind == Mask::Kind::both || node.kind == Mask::Kind::either) {
      --size;
      stack[size - 1] = join(node.kind == Mask::Kind::both, stack[size - 1], stack[size]);
    } else {
      stack[size++] = leaf(node);
    }
  }
  return std::move(stack[0]);
}

}  // namespace hotforge::attention
