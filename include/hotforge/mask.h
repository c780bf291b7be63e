// Which keys a query sees, and what is added to their scores.
#pragma once

#include <cstdint>
#include <vector>

#include "hotforge/functor.h"
#include "hotforge/tensor.h"

namespace hotforge {

/// Below, p is a query's absolute position and j a key's. The kinds of mask are compiled in;
/// sizes and tensors are run-time values.
class HOTFORGE_API Mask {
 public:
  static constexpr int kUnlimited = -1;
  /// The most simple masks that `&` and `|` may join.
  static constexpr int kMaxParts = 6;

  enum class Kind : std::uint8_t {
    causal,
    window,
    chunked,
    key_range,
    tensor,
    alibi,
    custom,
    both,
    either,
    spans
  };

  struct Node {
    Kind kind = Kind::causal;
    /// A window's left and right; a chunk's size.
    int a = 0;
    int b = 0;
    /// A key range's first and end; a materialized mask; ALiBi's slopes; chunks' starts; spans' bounds.
    Tensor first;
    Tensor second;
    Functor functor;
  };

  /// Every key is visible.
  Mask() = default;
  /// j <= p.
  static Mask causal();
  /// p - left <= j <= p + right; either side may be kUnlimited. A model's `sliding_window` W is (W - 1, 0).
  static Mask window(int left, int right);
  /// j / size == p / size.
  static Mask chunked(int size);
  /// The same with j and p counted from starts[b], an int32 [B], as for a cache that is padded on the left.
  static Mask chunked(int size, const Tensor& starts);
  static Mask chunked_causal(int size);
  /// first[b] <= j < end[b], for left and right padding. Each is int32 [B], and either may be absent.
  static Mask key_range(const Tensor& first, const Tensor& end);
  /// j == p, or both lie in one of sequence b's spans, such as an image's tokens. `bounds` is int32 [B,
  /// spans, 2], of each span's first key and end. Empty spans pad it. Join it to a causal mask or a window
  /// with `|`.
  static Mask spans(const Tensor& bounds);
  /// [B, Sq, Sk] or [B, H, Sq, Sk]; a dimension of size 1 or stride 0 is broadcast.
  /// An fp16, bf16 or fp32 tensor is added to the scores. A boolean one is true where the key is visible.
  static Mask tensor(const Tensor& values);
  /// Adds -slopes[h] * |p - j|. Slopes are fp32 [H] or [B, H].
  static Mask alibi(const Tensor& slopes);
  /// A functor that defines `visible`, `score` or both, and optionally `classify` (docs/functors.md).
  static Mask custom(const Functor& functor);

  /// The intersection and the union of two masks' visible keys. Score changes of both apply, left first.
  friend HOTFORGE_API Mask operator&(const Mask& a, const Mask& b);
  friend HOTFORGE_API Mask operator|(const Mask& a, const Mask& b);

  /// The expression in postfix order; empty when every key is visible.
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }

 private:
  explicit Mask(Node node);
  static Mask join(const Mask& a, const Mask& b, Kind kind);

  std::vector<Node> nodes_;
};

}  // namespace hotforge
