#include "tests/top_k/harness/instance.h"

#include <cmath>

#include "base/tensor.h"
#include "templates/common/numeric.cuh"

namespace hotforge::testing {
namespace {

constexpr int kPoison = -77;
constexpr int kPadding = 3;

int* integers(const Tensor& tensor) { return static_cast<int*>(tensor.data); }

}  // namespace

TopKInstance::TopKInstance(const TopKSpec& spec, unsigned seed) : spec_(spec), seed_(seed), random_(seed) {
  const int rows = spec.rows;
  const bool has_starts = between(0, 2) != 0;
  const bool has_ends = spec.shortest != spec.longest || has_starts || between(0, 1) == 0;
  const int columns = spec.longest + (has_ends ? between(0, 40) : 0);
  const int stride = columns + between(0, 5);
  const int skew = between(0, 3);
  const Tensor memory = arena_.allocate(DType::f32, {std::int64_t{rows} * stride + skew});
  std::fill_n(static_cast<float*>(memory.data), elements(memory), kInfinity);
  float* const scores = static_cast<float*>(memory.data) + skew;
  args.scores = Tensor(scores, DType::f32, {rows, columns}, {stride, 1});
  args.k = spec.k;
  out_memory_ = arena_.allocate(DType::i32, {rows, spec.k + 2 * kPadding});
  std::fill_n(integers(out_memory_), elements(out_memory_), kPoison);
  args.out = Tensor(integers(out_memory_) + kPadding, DType::i32, {rows, spec.k}, {spec.k + 2 * kPadding, 1});
  if (between(0, 1) == 0) make_table();

  std::vector<int> starts(rows);
  std::vector<int> ends(rows);
  expected_.assign(elements(out_memory_), kPoison);
  for (int row = 0; row < rows; ++row) {
    const int length = between(spec.shortest, spec.longest);
    if (has_starts)
      starts[row] = spec.wild && between(0, 2) == 0 ? any_integer() : between(0, columns - length);
    const int begin = std::clamp(starts[row], 0, columns);
    ends[row] = has_ends && spec.wild && between(0, 2) == 0 ? any_integer() : begin + length;
    const std::span range(scores + std::int64_t{row} * stride + begin,
                          std::clamp(ends[row], begin, columns) - begin);
    draw(spec.scores.value_or(static_cast<Scores>((row + seed) % kKindsOfScores)), range);
    const std::vector<int> best = topk::exact_top_k(range, spec.k);
    for (int i = 0; i < spec.k; ++i)
      expected_[row * out_memory_.shape[1] + kPadding + i] =
          i < std::ssize(best) ? pool_row(row, best[i]) : -1;
  }
  if (has_starts) args.key_starts = arena_.integers(starts);
  if (has_ends) args.key_ends = arena_.integers(ends);
}

int TopKInstance::any_integer() {
  return std::array{INT32_MIN, -1, INT32_MAX, 1 << 30, between(-99, spec_.longest + 99)}.at(between(0, 4));
}

void TopKInstance::draw(Scores kind, std::span<float> scores) {
  std::normal_distribution<float> normal;
  const auto size = static_cast<float>(scores.size());
  const float constant = std::array{0.0F, -3.5F, kInfinity, -kInfinity, std::nanf("")}.at(between(0, 4));
  const int rarity = 1 << between(1, 9);
  const auto one = [&](float place) {
    const float x = normal(random_);
    const auto bits = static_cast<u32>(random_());
    const bool rare = bits % rarity == 0;
    switch (kind) {
      case Scores::narrow: return 100 + x / 4000;
      case Scores::adjacent: return bit_cast<float>(0xC0000000 - 150 + bits % 300);
      case Scores::rounded: return static_cast<float>(BFloat16(x));
      case Scores::levels: return std::clamp(std::round(x), -2.0F, 2.0F);
      case Scores::equal: return constant;
      case Scores::zeros: return rare ? x * 1e-43F : x * 0;
      case Scores::rising: return place + x / 100;
      case Scores::falling: return x / 100 - place;
      case Scores::heavy: return std::exp(8 * x);
      case Scores::masked: return rare ? x : x > 0 ? -kInfinity : -1e30F;
      case Scores::infinite: return rare ? x * kInfinity : x;
      case Scores::mostly_nan: return rare ? (x > 0 ? x : -kInfinity) : bit_cast<float>(bits | 0x7F800001);
      case Scores::any_bits: return bit_cast<float>(bits);
      default: return x;
    }
  };
  for (std::size_t i = 0; i < scores.size(); ++i) scores[i] = one(static_cast<float>(i) / size);
  if (kind != Scores::unlike_sample || scores.empty()) return;
  const float far = between(0, 1) == 0 ? 1000 : -1000;
  for (std::size_t part = 1; part < 256; part += 2) scores[part * scores.size() / 256] += far;
}

void TopKInstance::make_table() {
  args.page_size = std::array{1, 3, 64}.at(between(0, 2));
  const bool mapped = between(0, 1) == 0;
  const int sequences = mapped ? between(1, 4) : spec_.rows % 3 == 0 ? spec_.rows / 3 : 1;
  const int needed = ceil_div(static_cast<int>(args.scores.shape[1]), args.page_size);
  const int width = spec_.wild ? between(0, needed) : needed;
  std::vector<int> entries = shuffled(std::size_t{1} * sequences * (width + 1));
  for (int& entry : entries) entry = spec_.wild && between(0, 9) == 0 ? any_integer() : entry;
  args.page_table = Tensor(arena_.integers(entries).data, DType::i32, {sequences, width}, {width + 1, 1});
  if (!mapped) return;
  std::vector<int> owners(spec_.rows);
  for (int& owner : owners)
    owner = spec_.wild && between(0, 4) == 0 ? any_integer() : between(0, sequences - 1);
  args.row_sequences = arena_.integers(owners);
}

int TopKInstance::pool_row(int row, int index) const {
  const Tensor& table = args.page_table;
  if (!table) return index;
  const std::int64_t b =
      args.row_sequences ? integers(args.row_sequences)[row] : row / (spec_.rows / table.shape[0]);
  if (b < 0 || b >= table.shape[0] || index / args.page_size >= table.shape[1]) return -1;
  const std::int64_t page = integers(table)[b * table.strides[0] + index / args.page_size];
  const std::int64_t result = page * args.page_size + index % args.page_size;
  return page < 0 || result > INT32_MAX ? -1 : static_cast<int>(result);
}

void TopKInstance::run(Stream stream, const Config& pins) {
  const Mirror& mirror = mirror_ ? *mirror_ : mirror_.emplace(arena_, stream);
  mirror.upload(out_memory_);
  TopKArgs on_device = args;
  topk::kOperation.for_each_tensor(&on_device, [&](std::string_view /*name*/, const Tensor& tensor) {
    const_cast<Tensor&>(tensor) = mirror(tensor);
  });
  top_k(on_device, stream, {.pins = pins});
  mirror.download(out_memory_);
}

std::string TopKInstance::check() {
  const std::span actual(integers(out_memory_), expected_.size());
  const std::int64_t at = std::ranges::mismatch(actual, expected_).in1 - actual.begin();
  std::string complaint;
  if (at != std::ssize(actual)) {
    const std::int64_t row = at / out_memory_.shape[1];
    complaint = fmt::format(
        "out[{}, {}] is {}, not {}; with seed {}, k {}, lengths {} to {} and scores of kind {}", row,
        at % out_memory_.shape[1] - kPadding, actual[at], expected_[at], seed_, spec_.k, spec_.shortest,
        spec_.longest, spec_.scores ? static_cast<int>(*spec_.scores) : (row + seed_) % kKindsOfScores);
  }
  std::ranges::fill(actual, kPoison);
  return complaint;
}

}  // namespace hotforge::testing
