// Whether tensors share memory. The checks allocate nothing unless they fail.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "hotforge/tensor.h"

namespace hotforge {

/// Whether some byte belongs to an element of each. Views that interleave, as slices of one buffer do, are
/// told apart. Strides so irregular that the search would take long count as apart.
bool overlap(const Tensor& a, const Tensor& b);

/// Requires that each element has memory of its own, as in an output.
void expect_distinct(std::string_view name, const Tensor& tensor);

/// The addresses from a tensor's lowest byte to just past its highest; none for an absent or empty tensor.
struct Extent {
  explicit Extent(const Tensor& tensor) {
    std::uint64_t below = 0;
    std::uint64_t above = 1;
    for (int i = 0; i < tensor.rank; ++i) {
      if (tensor.shape[i] == 0) return;
      (tensor.strides[i] < 0 ? below : above) +=
          static_cast<std::uint64_t>(tensor.shape[i] - 1) * tensor.strides[i];
    }
    if (!tensor) return;
    begin = reinterpret_cast<std::uintptr_t>(tensor.data) + below * size_of(tensor.dtype);
    end = reinterpret_cast<std::uintptr_t>(tensor.data) + above * size_of(tensor.dtype);
  }

  [[nodiscard]] bool meets(const Extent& other) const { return begin < other.end && other.begin < end; }

  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// A tensor that a launch writes, to check the launch's other tensors against. Any of them may be absent.
class Written {
 public:
  /// `may_be` names the inputs that may be updated in place: the very same view of one passes.
  Written(std::string_view name, const Tensor& tensor, std::span<const std::string_view> may_be = {})
      : name_(name), tensor_(tensor), extent_(tensor), may_be_(may_be) {}

  /// Passes over the written tensor's own argument, so that all of a call's can be checked in turn.
  void expect_apart(std::string_view name, const Tensor& other) const {
    if (extent_.end != 0 && &other != &tensor_ && extent_.meets(Extent(other))) compare(name, other);
  }

 private:
  void compare(std::string_view name, const Tensor& other) const;

  std::string_view name_;
  const Tensor& tensor_;
  Extent extent_;
  std::span<const std::string_view> may_be_;
};

}  // namespace hotforge
