#include "base/overlap.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"
#include "base/tensor.h"

namespace hotforge {
namespace {

/// Slices and transposes of one buffer take a few steps, or one for each row.
constexpr int kMaxSteps = 1 << 16;
/// No GPU has such addresses, and below them no sum overflows.
constexpr std::uint64_t kMaxExtent = std::uint64_t{1} << 58;

/// Two tensors share a byte if the distance from one's lowest byte to the other's highest is a sum of their
/// strides, each taken at most as often as its dimension allows.
class StrideSums {
 public:
  void add(const Tensor& tensor) {
    const int size = size_of(tensor.dtype);
    add(1, size - 1);
    for (int i = 0; i < tensor.rank; ++i) {
      if (tensor.shape[i] > 1) add(std::abs(tensor.strides[i]) * size, tensor.shape[i] - 1);
    }
  }

  bool reach(std::int64_t distance) {
    // Each term is searched in turn, largest first, and must leave what the smaller ones can make up.
    for (int i = count_ - 1; i > 0; --i) {
      terms_[i - 1].rest = terms_[i].rest + terms_[i].stride * terms_[i].most;
      terms_[i - 1].divisor = std::gcd(terms_[i - 1].stride, terms_[i].divisor);
    }
    return reach(distance, 0);
  }

 private:
  struct Term {
    std::int64_t stride = 0;
    std::int64_t most = 0;
    /// The largest sum of the later terms, and what divides every sum of this one and those.
    std::int64_t rest = 0;
    std::int64_t divisor = stride;
  };

  void add(std::int64_t stride, std::int64_t most) {
    if (stride == 0 || most == 0) return;
    Term* const end = terms_.data() + count_;
    Term* const place = std::find_if(terms_.data(), end, [&](const Term& t) { return t.stride <= stride; });
    if (place != end && place->stride == stride) {
      place->most += most;
    } else {
      std::move_backward(place, end, end + 1);
      *place = {stride, most};
      ++count_;
    }
  }

  bool reach(std::int64_t distance, int index) {
    if (index == count_) return distance == 0;
    const Term& term = terms_[index];
    if (distance % term.divisor != 0) return false;
    for (std::int64_t taken = std::min(distance / term.stride, term.most);
         taken >= 0 && distance - taken * term.stride <= term.rest && ++steps_ < kMaxSteps; --taken) {
      if (reach(distance - taken * term.stride, index + 1)) return true;
    }
    return false;
  }

  std::array<Term, 2 * Tensor::kMaxRank + 1> terms_;
  int count_ = 0;
  int steps_ = 0;
};

bool same_view(const Tensor& a, const Tensor& b) {
  bool same = a.data == b.data && size_of(a.dtype) == size_of(b.dtype) && a.rank == b.rank;
  for (int i = 0; same && i < a.rank; ++i)
    same = a.shape[i] == b.shape[i] && (a.shape[i] == 1 || a.strides[i] == b.strides[i]);
  return same;
}

}  // namespace

bool overlap(const Tensor& a, const Tensor& b) {
  const Extent first(a);
  const Extent second(b);
  if (!first.meets(second) || first.end - first.begin > kMaxExtent || second.end - second.begin > kMaxExtent)
    return false;
  StrideSums sums;
  sums.add(a);
  sums.add(b);
  return sums.reach(static_cast<std::int64_t>(second.end - 1 - first.begin));
}

void expect_distinct(std::string_view name, const Tensor& tensor) {
  if (elements(tensor) == 0) return;
  // The last dimensions, which are known to be distinct, and the elements that they span.
  Tensor inner = tensor;
  std::fill(inner.shape.begin(), inner.shape.end(), 1);
  std::uint64_t span = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    if (tensor.shape[i] == 1) continue;
    const std::int64_t stride = tensor.strides[i];
    if (stride < 0 || static_cast<std::uint64_t>(stride) < span) {
      Tensor later = inner;
      later.data = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.data) +
                                           static_cast<std::uint64_t>(stride) * size_of(tensor.dtype));
      later.shape[i] = tensor.shape[i] - 1;
      if (overlap(inner, later)) {
        refuse("{} has stride {} in dimension {}; an output needs its own memory for each element", name,
               stride, i);
      }
    }
    inner.shape[i] = tensor.shape[i];
    span += static_cast<std::uint64_t>(tensor.shape[i] - 1) * std::abs(stride);
  }
}

void Written::compare(std::string_view name, const Tensor& other) const {
  const bool may_be_same = std::ranges::find(may_be_, name) != may_be_.end();
  if ((may_be_same && same_view(tensor_, other)) || !overlap(tensor_, other)) return;
  refuse("{} is {} at {}, and shares memory with {}, {} at {}; give {} its own memory{}", name_,
         describe(tensor_), tensor_.data, name, describe(other), other.data, name_,
         may_be_same ? ", or the very same view" : "");
}

}  // namespace hotforge
