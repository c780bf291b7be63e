#include "tests/attention/harness/masks.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/tensor.h"
#include "examples/mask_functors.h"

namespace hotforge::testing {
namespace {

std::vector<int> draws(const MaskSetting& s, int least, int most) {
  std::vector<int> values(s.batch);
  for (int& value : values) value = std::uniform_int_distribution(least, most)(s.random);
  return values;
}

TestMask joined(const TestMask& a, const TestMask& b, bool both) {
  return {fmt::format("({} {} {})", a.name, both ? '&' : '|', b.name),
          [=](const MaskSetting& s) -> MaskOracle {
            const MaskOracle x = a.make(s);
            const MaskOracle y = b.make(s);
            return {both ? x.mask & y.mask : x.mask | y.mask,
                    [=](const Position& at) {
                      return both ? x.visible(at) && y.visible(at) : x.visible(at) || y.visible(at);
                    },
                    [=](const Position& at, double value) { return y.score(at, x.score(at, value)); },
                    [=](int batch, int position) {
                      const auto [low, high] =
                          std::minmax({x.first_key(batch, position), y.first_key(batch, position)});
                      return both ? high : low;
                    }};
          }};
}

}  // namespace

TestMask causal() { return window(Mask::kUnlimited, 0); }

TestMask window(int left, int right) {
  return {fmt::format("window({}, {})", left, right), [=](const MaskSetting&) -> MaskOracle {
            return {.mask = Mask::window(left, right),
                    .visible =
                        [=](const Position& at) {
                          return (left < 0 || at.position - at.key <= left) &&
                                 (right < 0 || at.key - at.position <= right);
                        },
                    .first_key =
                        [=](int, int position) { return left < 0 || position < left ? 0 : position - left; }};
          }};
}

TestMask chunked(int size) {
  return {fmt::format("chunked({})", size), [=](const MaskSetting&) -> MaskOracle {
            return {.mask = Mask::chunked(size),
                    .visible =
                        [=](const Position& at) {
                          return at.position >= 0 && at.key / size == at.position / size;
                        },
                    .first_key = [=](int, int position) { return std::max(position, 0) / size * size; }};
          }};
}

TestMask shifted_chunks(int size) {
  return {fmt::format("shifted_chunks({})", size), [=](const MaskSetting& s) -> MaskOracle {
            const std::vector<int> starts = draws(s, 0, s.max_keys);
            const auto chunk_of = [=](int batch, int key) {
              return static_cast<int>(std::floor(static_cast<double>(key - starts[batch]) / size));
            };
            return {.mask = Mask::chunked(size, s.arena.integers(starts)),
                    .visible =
                        [=](const Position& at) {
                          return chunk_of(at.batch, at.key) == chunk_of(at.batch, at.position);
                        },
                    .first_key =
                        [=](int batch, int position) {
                          return std::max(starts[batch] + chunk_of(batch, position) * size, 0);
                        }};
          }};
}

TestMask padded() {
  return {"padded", [](const MaskSetting& s) -> MaskOracle {
            const std::vector<int> first = draws(s, 0, s.max_keys / 3);
            const std::vector<int> end = draws(s, s.max_keys / 4, s.max_keys + 5);
            return {
                .mask = Mask::key_range(s.arena.integers(first), s.arena.integers(end)),
                .visible =
                    [=](const Position& at) { return at.key >= first[at.batch] && at.key < end[at.batch]; },
                .first_key = [=](int batch, int) { return first[batch]; }};
          }};
}

TestMask spans() {
  return {"spans", [](const MaskSetting& s) -> MaskOracle {
            constexpr int kSpans = 3;
            std::vector<int> bounds;
            for (int i = 0; i < s.batch * kSpans; ++i) {
              const auto first = static_cast<int>(s.random() % (s.max_keys + 1));
              bounds.insert(bounds.end(),
                            {first, first + static_cast<int>(s.random() % (s.max_keys / 3 + 4)) - 2});
            }
            const auto visible = [=](const Position& at) {
              bool found = at.key == at.position;
              for (int i = 2 * kSpans * at.batch; i < 2 * kSpans * (at.batch + 1); i += 2)
                found |= bounds[i] <= std::min(at.key, at.position) &&
                         std::max(at.key, at.position) < bounds[i + 1];
              return found;
            };
            return {Mask::spans(Tensor(s.arena.integers(bounds).data, DType::i32, {s.batch, kSpans, 2})),
                    visible};
          }};
}

TestMask materialized(DType dtype, bool each_head) {
  return {
      fmt::format("materialized({}, {})", to_string(dtype), each_head), [=](const MaskSetting& s) {
        const Tensor values = each_head
                                  ? s.arena.allocate(dtype, {s.batch, s.heads, s.max_queries, s.max_keys})
                                  : s.arena.allocate(dtype, {s.batch, s.max_queries, s.max_keys});
        for (std::int64_t i = 0; i < elements(values); ++i) {
          const auto draw = static_cast<int>(s.random() % 32);
          write(values, i, dtype == DType::boolean ? draw % 2 : draw == 0 ? -HUGE_VAL : (draw - 16) / 8.0);
        }
        const auto value = [=, heads = s.heads, rows = s.max_queries,
                            columns = s.max_keys](const Position& at) {
          const std::int64_t matrix = each_head ? at.batch * heads + at.head : at.batch;
          return read(values, (matrix * rows + at.query) * columns + at.key);
        };
        MaskOracle oracle{Mask::tensor(values)};
        if (dtype == DType::boolean) {
          oracle.visible = [=](const Position& at) { return value(at) != 0; };
        } else {
          oracle.score = [=](const Position& at, double score) { return score + value(at); };
        }
        return oracle;
      }};
}

TestMask alibi(bool each_sequence) {
  return {fmt::format("alibi({})", each_sequence), [=](const MaskSetting& s) -> MaskOracle {
            const Tensor slopes = each_sequence ? s.arena.allocate(DType::f32, {s.batch, s.heads})
                                                : s.arena.allocate(DType::f32, {s.heads});
            for (std::int64_t i = 0; i < elements(slopes); ++i)
              write(slopes, i, std::exp2(-2.0 - static_cast<double>(s.random() % 7)));
            return {.mask = Mask::alibi(slopes),
                    .score = [=, stride = each_sequence ? s.heads : 0](const Position& at, double value) {
                      return value -
                             read(slopes, at.batch * stride + at.head) * std::abs(at.position - at.key);
                    }};
          }};
}

TestMask stripes() {
  return {"stripes", [](const MaskSetting& s) -> MaskOracle {
            const auto period = static_cast<std::int32_t>(2 + s.random() % 5);
            Functor functor("stripes", R"(
              bool visible(Position at) const { return (at.key + at.query + at.head + at.batch) % period != 0; }
              float score(Position at, float s) const { return gain * s + at.key % 3; })");
            return {
                Mask::custom(functor.bind("period", period).bind("gain", -0.5F)),
                [=](const Position& at) { return (at.key + at.query + at.head + at.batch) % period != 0; },
                [](const Position& at, double value) { return -0.5 * value + at.key % 3; }};
          }};
}

TestMask packed_documents() {
  return {"packed_documents", [](const MaskSetting& s) -> MaskOracle {
            const Tensor documents = s.arena.allocate(DType::i32, {s.batch, s.max_keys});
            int document = 0;
            for (std::int64_t i = 0; i < elements(documents); ++i)
              write(documents, i, document += s.random() % 200 == 0 ? 1 : 0);
            return {examples::packed_documents(documents), [=](const Position& at) {
                      const std::int64_t row = at.batch * documents.strides[0];
                      return at.key <= at.position &&
                             read(documents, row + at.key) == read(documents, row + at.position);
                    }};
          }};
}

TestMask prefix_lm() {
  return {"prefix_lm", [](const MaskSetting& s) -> MaskOracle {
            const std::vector<int> prefix = draws(s, 0, s.max_keys);
            return {examples::prefix_lm(s.arena.integers(prefix)),
                    [=](const Position& at) { return at.key < std::max(prefix[at.batch], at.position + 1); }};
          }};
}

TestMask speculative_tree() {
  return {"speculative_tree", [](const MaskSetting& s) -> MaskOracle {
            const Tensor ancestors = s.arena.allocate(DType::i64, {s.batch, s.max_queries});
            auto* const bits = static_cast<std::uint64_t*>(ancestors.data);
            for (std::int64_t i = 0; i < elements(ancestors); ++i) {
              const std::int64_t draft = i % s.max_queries;
              bits[i] = (draft == 0 ? 0 : bits[i - 1 - s.random() % draft]) | std::uint64_t{1} << draft;
            }
            return {examples::speculative_tree(ancestors), [=](const Position& at) {
                      const int cached = at.position - at.query;
                      return at.key < cached ||
                             (bits[at.batch * ancestors.strides[0] + at.query] >> (at.key - cached)) % 2 == 1;
                    }};
          }};
}

TestMask operator&(const TestMask& a, const TestMask& b) { return joined(a, b, true); }

TestMask operator|(const TestMask& a, const TestMask& b) { return joined(a, b, false); }

}  // namespace hotforge::testing
