#include "ops/attention/mask_expression.h"

#include <algorithm>

#include "base/hash.h"
#include "framework/functor_case.h"
#include "framework/views.h"
#include "ops/attention/operation.h"

namespace hotforge::attention {
namespace {

using Kind = Mask::Kind;

// Each query looks at all of them.
constexpr int kMaxSpans = 1 << 16;

int limited(int size) {
  return size == Mask::kUnlimited ? Reach::kUnbounded : std::min(size, Reach::kUnbounded);
}

u64 address(const Tensor& tensor) { return tensor ? reinterpret_cast<std::uintptr_t>(tensor.data) : 0; }

// A dimension of size 1 is broadcast.
u64 stride(const Tensor& tensor, int dimension) {
  return tensor.shape[dimension] > 1 ? tensor.strides[dimension] : 0;
}

void check_materialized(const Tensor& values, const Sizes& sizes, std::int64_t heads) {
  static constexpr std::initializer_list<DType> kTypes{DType::boolean, DType::bf16, DType::f16, DType::f32};
  const auto or_one = [&](int dimension, std::int64_t size) {
    return values.shape[dimension] == 1 ? 1 : size;
  };
  // Queries and keys may have room to spare.
  const auto covering = [&](int dimension, std::int64_t size) {
    return std::max(values.shape[dimension], or_one(dimension, size));
  };
  if (values.rank == 3) {
    expect("the mask tensor", values, kTypes,
           {or_one(0, sizes.batch), covering(1, sizes.queries), covering(2, sizes.keys)}, "[B, Sq, Sk]");
  } else {
    expect("the mask tensor", values, kTypes,
           {or_one(0, sizes.batch), or_one(1, heads), covering(2, sizes.queries), covering(3, sizes.keys)},
           "[B, H, Sq, Sk]");
  }
}

// Writes a simple mask's words, and returns their end.
u64* fill_words(const Mask::Node& node, u64* words) {
  const auto put = [&](std::initializer_list<u64> values) {
    return std::copy(values.begin(), values.end(), words);
  };
  const Tensor& tensor = node.first;
  switch (node.kind) {
    case Kind::window: return put({u64(limited(node.a)), u64(limited(node.b))});
    case Kind::chunked:
      return tensor ? put({u64(limited(node.a)), address(tensor)}) : put({u64(limited(node.a))});
    case Kind::key_range: return put({address(tensor), address(node.second)});
    case Kind::spans:
      return put({address(tensor), stride(tensor, 0), stride(tensor, 1), u64(tensor.shape[1])});
    case Kind::alibi: return put({address(tensor), tensor.rank == 2 ? stride(tensor, 0) : 0});
    case Kind::tensor: {
      const int queries = std::max(tensor.rank - 2, 0);
      const auto last = [&](int dimension) {
        return u64(std::clamp<std::int64_t>(tensor.shape[dimension] - 1, 0, kMaxLength));
      };
      return put({address(tensor), stride(tensor, 0), tensor.rank == 4 ? stride(tensor, 1) : 0,
                  stride(tensor, queries), stride(tensor, queries + 1),
                  last(queries) | last(queries + 1) << 32});
    }
    default:
      for (const Functor::Field& field : node.functor.fields()) *words++ = field.bits;
      return words;
  }
}

}  // namespace

void check_mask(const Mask& mask, const Sizes& sizes, std::int64_t heads) {
  const auto expect_keys = [&](std::string_view name, const Tensor& keys) {
    expect_indices(name, keys, sizes.batch, "[B]");
  };
  for (const Mask::Node& node : mask.nodes()) {
    if (node.kind == Kind::tensor) check_materialized(node.first, sizes, heads);
    if (node.kind == Kind::alibi) {
      node.first.rank == 2
          ? expect("the ALiBi slopes", node.first, {DType::f32}, {sizes.batch, heads}, "[B, H]")
          : expect("the ALiBi slopes", node.first, {DType::f32}, {heads}, "[H]");
      expect_rows("the ALiBi slopes", node.first);
    }
    if (node.kind == Kind::spans) {
      expect("the spans' bounds", node.first, kIndices, {sizes.batch, kAnySize, 2}, "[B, spans, 2]");
      expect_rows("the spans' bounds", node.first);
      expect_at_most("the spans' bounds", node.first, "spans", node.first.shape[1], kMaxSpans);
    }
    if (node.kind == Kind::chunked) expect_keys("the chunks' starts", node.first);
    if (node.kind == Kind::key_range) {
      expect_keys("the key range's first", node.first);
      expect_keys("the key range's end", node.second);
    }
  }
}

std::uint64_t mask_digest(const Mask& mask) {
  std::uint64_t digest = 0;
  for (const Mask::Node& node : mask.nodes()) {
    const std::array<char, 3> kind{static_cast<char>(node.kind),
                                   node.kind == Kind::tensor ? static_cast<char>(node.first.dtype) : '\0',
                                   static_cast<char>(node.kind == Kind::chunked && node.first)};
    digest = hash64({kind.data(), kind.size()}, digest + node.functor.digest());
  }
  return digest;
}

std::string mask_text(const Mask& mask) {
  const auto leaf = [](const Mask::Node& node) -> std::string {
    switch (node.kind) {
      case Kind::causal: return "causal";
      case Kind::window: return "window";
      case Kind::chunked: return node.first ? "chunked:starts" : "chunked";
      case Kind::key_range: return "key_range";
      case Kind::tensor: return fmt::format("tensor:{}", to_string(node.first.dtype));
      case Kind::alibi: return "alibi";
      case Kind::spans: return "spans";
      default: return fmt::format("{}:{:016x}", node.functor.name(), node.functor.digest());
    }
  };
  return fold<std::string>(mask, "none", leaf, [](bool both, const std::string& a, const std::string& b) {
    return fmt::format("({}{}{})", a, both ? '&' : '|', b);
  });
}

void fill_mask_words(const Mask& mask, u64* words) {
  for (const Mask::Node& node : mask.nodes()) words = fill_words(node, words);
}

void write_mask(SourceWriter& writer, const Mask& mask) {
  writer.include("templates/attention/common/mask.cuh");
  std::array<u64, kMaskWords> words{};
  u64* next = words.data();
  int functors = 0;
  const auto leaf = [&](const Mask::Node& node) -> std::string {
    const auto word = next - words.data();
    next = fill_words(node, next);
    switch (node.kind) {
      case Kind::causal: return "Causal";
      case Kind::window: return fmt::format("Window<{}>", word);
      case Kind::chunked: return fmt::format("{}<{}>", node.first ? "ShiftedChunks" : "Chunked", word);
      case Kind::key_range: return fmt::format("KeyRange<{}>", word);
      case Kind::tensor: return fmt::format("Materialized<{}, {}>", word, device_type(node.first.dtype));
      case Kind::spans: return fmt::format("Spans<{}>", word);
      case Kind::alibi: return fmt::format("Alibi<{}>", word);
      default: {
        const std::string type = fmt::format("Functor{}", functors++);
        writer.functor("hotforge::attention", type, node.functor);
        return fmt::format("Custom<{}, {}>", word, type);
      }
    }
  };
  writer.type("Mask", fold<std::string>(mask, "Unmasked", leaf,
                                        [](bool both, const std::string& a, const std::string& b) {
                                          return fmt::format("{}<{}, {}>", both ? "Both" : "Either", a, b);
                                        }));
}

Mask mask_of(const Mask::Node& node) {
  switch (node.kind) {
    case Kind::causal: return Mask::causal();
    case Kind::window: return Mask::window(node.a, node.b);
    case Kind::chunked: return Mask::chunked(node.a, node.first);
    case Kind::key_range: return Mask::key_range(node.first, node.second);
    case Kind::tensor: return Mask::tensor(node.first);
    case Kind::spans: return Mask::spans(node.first);
    case Kind::alibi: return Mask::alibi(node.first);
    default: return Mask::custom(node.functor);
  }
}

Mask transform(const Mask& mask, const std::function<Mask(const Mask::Node&)>& replace) {
  return fold<Mask>(mask, {}, replace,
                    [](bool both, const Mask& a, const Mask& b) { return both ? a & b : a | b; });
}

Mask without_memory(const Mask& mask) {
  return transform(mask, [](Mask::Node node) {
    if (node.first) node.first = hotforge::without_memory(node.first);
    if (node.second) node.second = hotforge::without_memory(node.second);
    node.functor = hotforge::without_memory(node.functor);
    return mask_of(node);
  });
}

int Reach::span() const {
  const int window = left < kUnbounded && right < kUnbounded ? left + right + 1 : 0;
  return chunk != 0 && (window == 0 || chunk < window) ? chunk : window;
}

std::int64_t Reach::visible(std::int64_t position, std::int64_t keys) const {
  std::int64_t begin = std::max<std::int64_t>(position - left, 0);
  std::int64_t end = std::min(position + right + 1, keys);
  if (chunk != 0) {
    if (position < 0) return 0;
    begin = std::max(begin, position / chunk * chunk);
    end = std::min(end, (position / chunk + 1) * chunk);
  }
  return std::max<std::int64_t>(end - begin, 0);
}

Reach reach_of(const Mask& mask) {
  const auto leaf = [](const Mask::Node& node) -> Reach {
    switch (node.kind) {
      case Kind::causal: return {.right = 0};
      case Kind::window: return {limited(node.a), limited(node.b)};
      case Kind::chunked: return {.chunk = limited(node.a)};
      // Most tokens are in none.
      case Kind::spans: return {0, 0};
      default: return {};
    }
  };
  return fold<Reach>(mask, {}, leaf, [](bool both, const Reach& a, const Reach& b) -> Reach {
    if (both) return {std::min(a.left, b.left), std::min(a.right, b.right), std::max(a.chunk, b.chunk)};
    return {std::max(a.left, b.left), std::max(a.right, b.right), a.chunk == b.chunk ? a.chunk : 0};
  });
}

}  // namespace hotforge::attention
