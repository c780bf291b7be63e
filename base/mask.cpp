#include "hotforge/mask.h"

#include "base/error.h"

namespace hotforge {

Mask::Mask(Node node) { nodes_.push_back(std::move(node)); }

Mask Mask::causal() { return Mask(Node{.kind = Kind::causal}); }

Mask Mask::window(int left, int right) {
  if (left < kUnlimited || right < kUnlimited) {
    refuse("window is ({}, {}); each side is a count of keys, or -1 for unlimited", left, right);
  }
  if (left == kUnlimited && right == kUnlimited) return {};
  if (left == kUnlimited && right == 0) return causal();
  return Mask(Node{.kind = Kind::window, .a = left, .b = right});
}

Mask Mask::chunked(int size) { return chunked(size, {}); }

Mask Mask::chunked(int size, const Tensor& starts) {
  if (size < 1) refuse("chunk size is {}; pass 1 or more", size);
  return Mask(Node{.kind = Kind::chunked, .a = size, .first = starts});
}

Mask Mask::chunked_causal(int size) { return chunked(size) & causal(); }

Mask Mask::key_range(const Tensor& first, const Tensor& end) {
  if (!first && !end) return {};
  return Mask(Node{.kind = Kind::key_range, .first = first, .second = end});
}

Mask Mask::spans(const Tensor& bounds) { return Mask(Node{.kind = Kind::spans, .first = bounds}); }

Mask Mask::tensor(const Tensor& values) { return Mask(Node{.kind = Kind::tensor, .first = values}); }

Mask Mask::alibi(const Tensor& slopes) { return Mask(Node{.kind = Kind::alibi, .first = slopes}); }

Mask Mask::custom(const Functor& functor) {
  if (!functor) refuse("the mask's functor is empty; construct it with a name and source");
  for (const Functor::Field& field : functor.fields()) {
    if (field.writable) {
      refuse("functor {} binds {} as an output; a mask only reads, so use bind", functor.name(), field.name);
    }
  }
  return Mask(Node{.kind = Kind::custom, .functor = functor});
}

Mask Mask::join(const Mask& a, const Mask& b, Kind kind) {
  Mask result = a;
  result.nodes_.insert(result.nodes_.end(), b.nodes_.begin(), b.nodes_.end());
  result.nodes_.push_back(Node{.kind = kind});
  const std::size_t parts = (result.nodes_.size() + 1) / 2;
  if (parts > kMaxParts) refuse("mask joins {} parts; the limit is {}, so use a functor", parts, kMaxParts);
  std::size_t fields = 0;
  for (const Node& node : result.nodes_) fields += node.functor.fields().size();
  if (fields > Functor::kMaxFields) {
    refuse("mask has {} functor fields in all; the limit is {}", fields, Functor::kMaxFields);
  }
  return result;
}

Mask operator&(const Mask& a, const Mask& b) {
  if (a.nodes_.empty()) return b;
  if (b.nodes_.empty()) return a;
  return Mask::join(a, b, Mask::Kind::both);
}

Mask operator|(const Mask& a, const Mask& b) {
  if (a.nodes_.empty() && b.nodes_.empty()) return a;
  // The other side may change scores, so it stays even though every key is visible.
  const Mask all(Mask::Node{.kind = Mask::Kind::window, .a = Mask::kUnlimited, .b = Mask::kUnlimited});
  return Mask::join(a.nodes_.empty() ? all : a, b.nodes_.empty() ? all : b, Mask::Kind::either);
}

}  // namespace hotforge
