#include "tests/append_kv/harness/instance.h"

#include <cmath>

#include "framework/views.h"

namespace hotforge::testing {
namespace {

int integer(const Tensor& tensor, std::int64_t index) { return static_cast<int>(read(tensor, index)); }

// Of a sequence's first row.
std::int64_t start_of(const Tensor& rows, const Tensor& offsets, int b) {
  return (offsets ? integer(offsets, b) : b) * rows.strides[0];
}

}  // namespace

AppendInstance::AppendInstance(const append::Variant& v, unsigned seed, int most_tokens)
    : variant_(v), seed_(seed), random_(seed) {
  const int batch = between(1, 6);
  const int room = most_tokens + 12;
  const auto draw = [&](int low, int high, bool even) {
    std::vector<int> values(batch, between(low, high));
    for (int& value : values) value = even ? value : between(low, high);
    return values;
  };
  const std::vector<int> keys = draw(0, most_tokens, between(0, 1) == 0);
  const std::vector<int> queries = between(0, 1) == 0 ? keys : draw(0, most_tokens, between(0, 1) == 0);
  args.k = tokens(v.dtype, keys, v.kv_heads, v.depth, args.new_key_offsets);
  std::vector<std::int64_t> shape = shape_of(args.k);
  shape.back() = v.value_depth;
  args.v = rows(v.dtype, shape);
  args.kv_lengths = arena_.integers(draw(-2, 18, false));
  args.out_lengths = rows(DType::i32, {batch}, "out_lengths");
  make_cache(batch, room);
  for (Tensor* descale : {&args.k_descale, &args.v_descale}) {
    if (v.kv_dtype == v.dtype || between(0, 3) == 0) continue;
    *descale = arena_.allocate(DType::f32, {batch, v.kv_heads});
    for (int i = 0; i < batch * v.kv_heads; ++i) write(*descale, i, between(1, 40) / 16.0);
  }
  if (v.rotary != 0) {
    args.rotary_cos = rows(v.rotary_dtype, {room, v.rotary / 2});
    args.rotary_sin = rows(v.rotary_dtype, {room, v.rotary / 2});
    args.rotary_interleaved = between(0, 1) == 0;
    if (between(0, 1) == 0) args.rotary_positions = arena_.integers(draw(-2, 16, false));
  }
  if (v.heads != 0) {
    args.q = tokens(v.q_dtype, queries, v.heads, v.depth, args.q_offsets);
    args.q_out = rows(v.q_dtype, shape_of(args.q), "q_out");
    args.q_same_position = between(0, 1) == 0;
    args.out_q_lengths = rows(DType::i32, {batch}, "out_q_lengths");
  }
  work_out(keys, queries);
}

// Rows may be padded. An output is left poisoned.
Tensor AppendInstance::rows(DType dtype, std::vector<std::int64_t> shape, const char* output) {
  const std::int64_t columns = shape.back();
  if (shape.size() > 1) shape.back() += variant_.unaligned ? 1 : 16 * between(0, 1);
  Tensor tensor = arena_.allocate(dtype, shape);
  if (output != nullptr)
    outputs_.push_back(
        {output, tensor, std::vector<double>(elements(tensor), dtype == DType::i32 ? -1 : NAN)});
  std::normal_distribution<double> normal;
  for (std::int64_t i = 0; output == nullptr && i < elements(tensor); ++i) write(tensor, i, normal(random_));
  tensor.shape.at(tensor.rank - 1) = columns;
  return tensor;
}

// Ragged ones have rows of no sequence at both ends.
Tensor AppendInstance::tokens(DType dtype, const std::vector<int>& counts, int heads, int depth,
                              Tensor& offsets) {
  if (std::ranges::min(counts) == std::ranges::max(counts) && between(0, 2) != 0)
    return rows(dtype, {std::ssize(counts), counts[0], heads, depth});
  std::vector<int> starts{between(0, 2)};
  for (const int count : counts) starts.push_back(starts.back() + count);
  offsets = arena_.integers(starts);
  return rows(dtype, {starts.back() + between(0, 2), heads, depth});
}

void AppendInstance::make_cache(int batch, int room) {
  const auto table = [&](int count) {
    std::vector<int> entries = shuffled(count);
    for (int& entry : entries) entry = between(0, count + 3) > 0 ? entry : between(0, 1) == 0 ? -1 : count;
    return arena_.integers(entries);
  };
  std::vector<std::int64_t> shape{batch, room};
  if (const int kind = between(0, 4); kind == 1) {
    std::vector<int> starts{1};
    for (int b = 0; b < batch; ++b) starts.push_back(starts.back() + between(0, room));
    args.kv_offsets = arena_.integers(starts);
    shape = {starts.back() + 1};
  } else if (kind == 2) {
    args.slot_table = table(batch);
  } else if (kind > 2) {
    const int page = std::array{1, 3, 16}.at(between(0, 2));
    const int width = ceil_div(room, page);
    args.page_table = Tensor(table(batch * width).data, DType::i32, {batch, width});
    shape = {std::int64_t{batch} * width, page};
  }
  shape.insert(shape.end(), {variant_.kv_heads, variant_.depth});
  args.k_cache = rows(variant_.kv_dtype, shape, "k_cache");
  shape.back() = variant_.value_depth;
  args.v_cache = rows(variant_.kv_dtype, shape, "v_cache");
}

std::int64_t AppendInstance::place(const Tensor& cache, int b, int key) const {
  if (integer(args.kv_lengths, b) < 0) return -1;
  if (args.kv_offsets) {
    const int row = integer(args.kv_offsets, b) + key;
    return row < integer(args.kv_offsets, b + 1) ? row * cache.strides[0] : -1;
  }
  const std::int64_t width = args.page_table ? args.page_table.shape[1] : 1;
  if (key >= width * cache.shape[1]) return -1;
  const Tensor& table = args.page_table ? args.page_table : args.slot_table;
  const int outer = table ? integer(table, b * width + key / cache.shape[1]) : b;
  return outer < 0 || outer >= cache.shape[0]
             ? -1
             : outer * cache.strides[0] + key % cache.shape[1] * cache.strides[1];
}

void AppendInstance::expect(const Tensor& tensor, std::int64_t index, double value) {
  for (Output& output : outputs_) {
    if (output.memory.data == tensor.data && !output.expected.empty()) output.expected.at(index) = value;
  }
}

void AppendInstance::expect_row(const Tensor& from, std::int64_t source, const Tensor& to,
                                std::int64_t target, int rotary, int position, double descale) {
  for (int column = 0; column < from_end(from, 1); ++column) {
    double value = read(from, source + column);
    if (column < rotary && (position < 0 || position >= args.rotary_cos.shape[0])) {
      value = NAN;
    } else if (column < rotary) {
      const int partner = args.rotary_interleaved ? column ^ 1 : (column + rotary / 2) % rotary;
      const int pair = args.rotary_interleaved ? column / 2 : column % (rotary / 2);
      value = value * read(args.rotary_cos, position * args.rotary_cos.strides[0] + pair) +
              (partner > column ? -1 : 1) * read(from, source + partner) *
                  read(args.rotary_sin, position * args.rotary_sin.strides[0] + pair);
    }
    expect(to, target + column, value / descale);
  }
}

void AppendInstance::work_out(const std::vector<int>& keys, const std::vector<int>& queries) {
  const auto stride = [](const Tensor& tensor, int index) { return tensor.strides.at(tensor.rank - index); };
  for (int b = 0; b < std::ssize(keys); ++b) {
    const int length = integer(args.kv_lengths, b);
    const int first = args.rotary_positions ? integer(args.rotary_positions, b) : length;
    const auto move = [&](const Tensor& from, const Tensor& cache, const Tensor& descale, int rotary) {
      for (int i = 0; i < keys[b]; ++i) {
        const std::int64_t target = place(cache, b, length + i);
        for (int head = 0; target >= 0 && head < variant_.kv_heads; ++head) {
          expect_row(from,
                     start_of(from, args.new_key_offsets, b) + i * stride(from, 3) + head * stride(from, 2),
                     cache, target + head * stride(cache, 2), rotary, first + i,
                     descale ? read(descale, b * variant_.kv_heads + head) : 1);
        }
      }
    };
    move(args.k, args.k_cache, args.k_descale, variant_.rotary);
    move(args.v, args.v_cache, args.v_descale, 0);
    int kept = 0;
    while (kept < keys[b] && place(args.k_cache, b, length + kept) >= 0) ++kept;
    expect(args.out_lengths, b, length + kept);
    if (!args.q) continue;
    expect(args.out_q_lengths, b, std::max(queries[b] - keys[b] + kept, 0));
    for (int i = 0; i < queries[b] * variant_.heads; ++i) {
      const auto row = [&](const Tensor& q) { return start_of(q, args.q_offsets, b) + i * stride(q, 2); };
      expect_row(args.q, row(args.q), args.q_out, row(args.q_out), variant_.rotary,
                 first + (args.q_same_position ? 0 : i / variant_.heads), 1);
    }
  }
}

void AppendInstance::run(Stream stream) {
  const Mirror mirror(arena_, stream);
  AppendKvArgs on_device = args;
  append::kOperation.for_each_tensor(&on_device, [&](std::string_view /*name*/, const Tensor& tensor) {
    const_cast<Tensor&>(tensor) = mirror(tensor);
  });
  append_kv(on_device, stream);
  for (const Output& output : outputs_) mirror.download(output.memory);
}

std::string AppendInstance::check() const {
  for (const auto& [name, memory, expected] : outputs_) {
    const double subnormal = memory.dtype == DType::e4m3 ? 0x1p-10 : 0;
    for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
      const double actual = read(memory, i);
      const double allowed = unit_roundoff(memory.dtype) * std::abs(expected[i]) + 2e-5 + subnormal;
      if (std::isnan(expected[i]) ? !std::isnan(actual) : !(std::abs(actual - expected[i]) <= allowed)) {
        return fmt::format("element {} of {} is {}, not {}; with seed {} and {}", i, name, actual,
                           expected[i], seed_, append::kOperation.variant_of({.variant = variant_}));
      }
    }
  }
  return {};
}

}  // namespace hotforge::testing
