#include "tests/attention/harness/instance.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/tensor.h"

namespace hotforge::testing {
namespace {

using Shape = std::vector<std::int64_t>;

int largest(const std::vector<int>& values) {
  return values.empty() ? 0 : *std::max_element(values.begin(), values.end());
}

std::vector<int> offsets_of(const std::vector<int>& lengths) {
  std::vector<int> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

std::vector<int> shuffled(int count, std::mt19937& random) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 0);
  std::shuffle(values.begin(), values.end(), random);
  return values;
}

Tensor columns(Tensor tensor, std::int64_t first, std::int64_t count) {
  if (elements(tensor) != 0) tensor.data = static_cast<char*>(tensor.data) + first * size_of(tensor.dtype);
  tensor.shape[tensor.rank - 1] = count;
  return tensor;
}

std::int64_t index_of(const Tensor& tensor, int outer, int row, const Element& at) {
  const std::int64_t* strides = tensor.strides.data() + tensor.rank - 3;
  return (tensor.rank == 4 ? outer * tensor.strides[0] : 0) + row * strides[0] + at.head * strides[1] +
         at.column;
}

}  // namespace

std::string Case::text() const {
  return fmt::format(
      "{}->{} heads {}/{} depth {}/{} queries [{}] keys [{}] mask {} operand {} page {} ragged_queries {} "
      "strides {} "
      "exclude_new {} new_keys [{}] top_left {} scale {} softcap {} sinks {} sharpness {} seed {} e4m3_kv {} "
      "e4m3_q {} partitions {} batch_invariant {}",
      to_string(dtype), to_string(out_dtype.value_or(dtype)), heads, kv_heads, depth,
      value_depth.value_or(depth),
      fmt::join(queries.begin(), queries.begin() + std::min<std::ptrdiff_t>(std::ssize(queries), 12), " "),
      fmt::join(keys.begin(), keys.begin() + std::min<std::ptrdiff_t>(std::ssize(keys), 12), " "), mask.name,
      static_cast<int>(operand), page, ragged_queries, static_cast<int>(strides), lengths_exclude_new,
      fmt::join(new_keys, " "), top_left, scale.value_or(NAN), softcap, sinks.size(), sharpness, seed,
      e4m3_kv, e4m3_q, partitions, batch_invariant);
}

Instance::Instance(Case description) : case_(std::move(description)) {
  std::mt19937 random(case_.seed);
  const int batch = static_cast<int>(case_.queries.size());
  // A bound of 0 would mean "as the shapes allow", and ragged queries have spare rows.
  const int most_queries = std::max(largest(case_.queries), case_.ragged_queries ? 1 : 0);
  args_.max_queries = most_queries;
  args_.max_keys = std::max(largest(case_.keys), 1);
  oracle_ = case_.mask.make({arena_, random, batch, case_.heads, most_queries, largest(case_.keys)});
  args_.mask = oracle_.mask;
  args_.scale = case_.scale;
  args_.softcap = case_.softcap;
  args_.top_left = case_.top_left;
  args_.partitions = case_.partitions;
  args_.batch_invariant = case_.batch_invariant;
  args_.fill_out = case_.fill_out;
  args_.fill_lse = case_.fill_lse;
  args_.q_descale = allocate_descale(case_.q_descales);
  args_.k_descale = allocate_descale(case_.k_descales);
  args_.v_descale = allocate_descale(case_.v_descales);
  args_.lengths_exclude_new = case_.lengths_exclude_new;
  if (!case_.new_keys.empty()) args_.new_key_offsets = arena_.integers(offsets_of(case_.new_keys));
  if (!case_.sinks.empty()) {
    args_.sinks = arena_.allocate(case_.fp32_sinks ? DType::f32 : case_.dtype, {case_.heads});
    for (int h = 0; h < case_.heads; ++h) write(args_.sinks, h, case_.sinks[h % case_.sinks.size()]);
  }
  place_queries();

  Shape shape = place_keys(random);
  const int value_depth = case_.value_depth.value_or(case_.depth);
  const auto garbage_filled = [&](int depth) {
    Shape full = shape;
    full.insert(full.end(), {case_.kv_heads, depth});
    Tensor whole;
    const Tensor view = allocate_rows(case_.e4m3_kv ? DType::e4m3 : case_.dtype, full, whole);
    for (std::int64_t i = 0; !std::isnan(case_.garbage) && i < elements(whole); ++i)
      write(whole, i, case_.garbage);
    return view;
  };
  if (case_.strides == Strides::interleaved) {
    const Tensor both = garbage_filled(case_.depth + value_depth);
    args_.k = columns(both, 0, case_.depth);
    args_.v = columns(both, case_.depth, value_depth);
  } else {
    args_.k = garbage_filled(case_.depth);
    args_.v = garbage_filled(value_depth);
  }
  fill(random);
}

Tensor Instance::allocate_rows(DType dtype, Shape shape, Tensor& whole) {
  const std::size_t rows = shape.size() - 3;
  const std::int64_t depth = shape.back();
  const bool transposed = case_.strides == Strides::transposed;
  if (transposed) std::swap(shape[rows], shape[rows + 1]);
  if (case_.strides == Strides::interleaved || case_.strides == Strides::misaligned) shape.back() += 16;
  whole = arena_.allocate(dtype, shape);
  Tensor view = columns(whole, case_.strides == Strides::misaligned ? 1 : 0, depth);
  if (transposed) {
    std::swap(view.shape[rows], view.shape[rows + 1]);
    std::swap(view.strides[rows], view.strides[rows + 1]);
  }
  return view;
}

Tensor Instance::allocate_descale(const std::vector<float>& values) {
  if (values.empty()) return {};
  const std::int64_t batch = std::ssize(case_.queries);
  const Tensor all = arena_.allocate(DType::f32, {batch, case_.kv_heads});
  for (std::int64_t i = 0; i < elements(all); ++i) write(all, i, values[i % values.size()]);
  return values.size() == 1 ? Tensor(all.data, all.dtype, {batch, case_.kv_heads}, {0, 0}) : all;
}

void Instance::place_queries() {
  const auto batch = static_cast<std::int64_t>(case_.queries.size());
  const int longest = largest(case_.queries);
  Shape shape{batch, longest, case_.heads, case_.depth};
  Shape lse{batch, case_.heads, longest};
  q_rows_.assign(batch, 0);
  if (case_.ragged_queries) {
    q_rows_ = offsets_of(case_.queries);
    args_.q_offsets = arena_.integers(q_rows_);
    // Engines pad the token count, and the spare rows belong to no sequence.
    const std::int64_t total = q_rows_.back() + case_.seed % 3 + case_.spare_rows;
    shape = {total, case_.heads, case_.depth};
    lse = {case_.heads, total};
  } else if (std::count(case_.queries.begin(), case_.queries.end(), longest) != batch) {
    args_.q_lengths = arena_.integers(case_.queries);
  }
  Tensor whole_q;
  args_.q = allocate_rows(case_.e4m3_q ? DType::e4m3 : case_.dtype, shape, whole_q);
  shape.back() = case_.value_depth.value_or(case_.depth);
  args_.out = allocate_rows(case_.out_dtype.value_or(case_.dtype), shape, whole_out_);
  if (case_.lse) args_.lse = arena_.allocate(DType::f32, lse);
}

// Adds what locates the keys, and returns the leading dimensions of K and V.
Shape Instance::place_keys(std::mt19937& random) {
  const std::vector<int>& keys = case_.keys;
  const int batch = static_cast<int>(keys.size());
  const int longest = largest(keys);
  const bool cached = case_.operand == Operand::continuous || case_.operand == Operand::paged;
  const bool uneven =
      case_.operand == Operand::dense && std::count(keys.begin(), keys.end(), longest) != batch;
  if (cached || uneven || case_.lengths_exclude_new) {
    std::vector<int> lengths = keys;
    for (int b = 0; b < batch && case_.lengths_exclude_new; ++b)
      lengths[b] -= (case_.new_keys.empty() ? case_.queries : case_.new_keys)[b];
    args_.kv_lengths = arena_.integers(lengths);
  }
  const auto place = [&](const std::function<Place(int, int)>& where) {
    places_.resize(batch);
    for (int b = 0; b < batch; ++b) {
      for (int j = 0; j < keys[b]; ++j) places_[b].push_back(where(b, j));
    }
  };

  if (case_.operand == Operand::dense) {
    place([](int b, int j) { return Place{b, j}; });
    return {batch, longest};
  }
  if (case_.operand == Operand::ragged) {
    const std::vector<int> offsets = offsets_of(keys);
    args_.kv_offsets = arena_.integers(offsets);
    place([&](int b, int j) { return Place{0, offsets[b] + j}; });
    return {offsets.back()};
  }
  if (case_.operand == Operand::continuous) {
    std::vector<int> slots = shuffled(batch + 2, random);
    slots.resize(batch);
    args_.slot_table = arena_.integers(slots);
    place([&](int b, int j) { return Place{slots[b], j}; });
    return {batch + 2, longest + 3};
  }
  // Spare entries of the table, and those of pages that a window has left behind, stay -1.
  const int width = ceil_div(longest, case_.page);
  int pages = 2;
  for (const int length : keys) pages += ceil_div(length, case_.page);
  std::vector<int> free = shuffled(pages, random);
  args_.page_table = arena_.allocate(DType::i32, {batch, width});
  int page = 0;
  place([&](int b, int j) {
    if (j % case_.page == 0) {
      page = free.back();
      free.pop_back();
    }
    if (j >= first_key(b)) write(args_.page_table, b * width + j / case_.page, page);
    return Place{page, j % case_.page};
  });
  return {pages, case_.page};
}

void Instance::fill(std::mt19937& random) {
  // The sum of four uniform bytes is near enough to normal, and much quicker to draw.
  const auto draw = [&] {
    const unsigned bits = random();
    return (static_cast<int>((bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24)) - 510) /
           147.8;
  };
  const auto each = [](int b, int first, int rows, int heads, std::int64_t depth, const auto& use) {
    for (Element at{b, first, 0, 0}; at.row < rows; ++at.row) {
      for (at.head = 0; at.head < heads; ++at.head) {
        for (at.column = 0; at.column < depth; ++at.column) use(at);
      }
    }
  };
  for (int b = 0; b < std::ssize(case_.queries); ++b) {
    each(b, 0, case_.queries[b], case_.heads, case_.depth, [&](const Element& at) {
      write(args_.q, query_index(args_.q, at), case_.q ? case_.q(at) : case_.sharpness * draw());
    });
    each(b, first_key(b), case_.keys[b], case_.kv_heads, case_.depth,
         [&](const Element& at) { write(args_.k, key_index(args_.k, at), case_.k ? case_.k(at) : draw()); });
    each(b, first_key(b), case_.keys[b], case_.kv_heads, args_.v.shape[args_.v.rank - 1],
         [&](const Element& at) { write(args_.v, key_index(args_.v, at), case_.v ? case_.v(at) : draw()); });
  }
}

int Instance::start(int batch) const {
  if (case_.top_left) return 0;
  if (case_.new_keys.empty()) return case_.keys[batch] - case_.queries[batch];
  return case_.lengths_exclude_new ? case_.keys[batch] - case_.new_keys[batch] : 0;
}

int Instance::first_key(int batch) const { return oracle_.first_key(batch, start(batch)); }

std::int64_t Instance::query_index(const Tensor& tensor, const Element& at) const {
  return index_of(tensor, at.batch, q_rows_[at.batch] + at.row, at);
}

std::int64_t Instance::key_index(const Tensor& tensor, const Element& at) const {
  const Place place = places_[at.batch][at.row];
  return index_of(tensor, place.outer, place.row, at);
}

std::int64_t Instance::lse_index(int batch, int row, int head) const {
  const Tensor& lse = args_.lse;
  return (lse.rank == 3 ? batch * lse.strides[0] : 0) + head * lse.strides[lse.rank - 2] + q_rows_[batch] +
         row;
}

double Instance::out(const Element& at) const { return read(args_.out, query_index(args_.out, at)); }

double Instance::lse(int batch, int row, int head) const {
  return read(args_.lse, lse_index(batch, row, head));
}

AttentionArgs on_device(AttentionArgs args, const Mirror& mirror) {
  AttentionArgs& a = args;
  for (Tensor* tensor :
       {&a.q, &a.k, &a.v, &a.out, &a.lse, &a.sinks, &a.q_offsets, &a.q_lengths, &a.kv_offsets, &a.kv_lengths,
        &a.slot_table, &a.page_table, &a.new_key_offsets, &a.q_descale, &a.k_descale, &a.v_descale}) {
    *tensor = mirror(*tensor);
  }
  a.mask = attention::transform(a.mask, [&](const Mask::Node& node) {
    return attention::mask_of(
        {node.kind, node.a, node.b, mirror(node.first), mirror(node.second), mirror(node.functor)});
  });
  return args;
}

void Instance::poison() {
  std::memset(whole_out_.data, 0xFF, elements(whole_out_) * size_of(whole_out_.dtype));
  if (args_.lse) std::memset(args_.lse.data, 0xFF, elements(args_.lse) * sizeof(float));
}

void Instance::run(const Config& pins, Stream stream) {
  poison();
  const Mirror mirror(arena_, stream);
  flash_attention(args(mirror), stream, {.pins = pins});
  mirror.download(args_.out);
  mirror.download(args_.lse);
}

}  // namespace hotforge::testing
