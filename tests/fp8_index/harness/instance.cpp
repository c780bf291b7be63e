#include "tests/fp8_index/harness/instance.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "base/tensor.h"
#include "ops/fp8_index/selection.h"
#include "ops/top_k/operation.h"
#include "templates/fp8_index/common/fill.cuh"
#include "templates/fp8_index/scalar/scalar.cuh"
#include "tests/fp8_index/harness/shares.h"

namespace hotforge::testing {
namespace {

std::vector<int> offsets_of(const std::vector<int>& lengths, int first) {
  std::vector<int> offsets{first};
  for (const int length : lengths) offsets.push_back(offsets.back() + length);
  return offsets;
}

Tensor row_at(const Tensor& tensor, DType dtype, std::int64_t byte, int count) {
  return {static_cast<std::byte*>(tensor.data) + byte, dtype, {count}};
}

std::vector<double> values_of(const Tensor& tensor, std::int64_t first, int count) {
  std::vector<double> values(count);
  for (int i = 0; i < count; ++i) values[i] = read(tensor, first + i);
  return values;
}

double dot(const double* a, const double* b, int count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

template <class Element>
void run_scalar(const indexer::IndexParams& p, int blocks) {
  namespace scalar = indexer::scalar;
  const indexer::Tiling tiling = scalar::tiling_for(p.heads);
  scalar::Tiles tiles{};
  std::vector<scalar::Registers> registers(scalar::kThreads);
  // Backwards, so that a missing barrier shows.
  const auto each = [&](const auto& phase) {
    for (int thread = scalar::kThreads - 1; thread >= 0; --thread) phase(thread, registers[thread]);
  };
  for (indexer::Share share : shares_of(p, tiling, blocks, scalar::kThreads)) {
    while (share.next(p, tiling)) {
      for (int step = 0; step < share.work.steps; ++step)
        scalar::Step<Element>(p, share.work, step, tiles).run(each);
    }
  }
  for (int thread = 0; p.fill && thread < 32 * blocks; ++thread)
    indexer::fill_unscored(p, thread / 32, blocks, thread % 32);
}

}  // namespace

std::string IndexCase::text() const {
  const auto some = [](const std::vector<int>& values) {
    return fmt::join(values.begin(), values.begin() + std::min<std::size_t>(values.size(), 8), ",");
  };
  return fmt::format(
      "{} sequences, queries {} keys {} heads {} depth {} {} page {} causal {} ranges {} relative {} fill {} "
      "columns {} gaps {}",
      keys.size(), some(queries), some(keys), heads, depth, to_string(dtype), page, causal, ranges, relative,
      fill, columns, gaps);
}

IndexCase random_index_case(unsigned seed, int heads, int depth, int page, int most_keys) {
  std::mt19937 random(seed);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  IndexCase c{.heads = heads, .depth = depth, .page = page};
  const int equal = below(3) == 0 ? 1 + below(5) : 0;
  for (int b = below(6); b >= 0; --b) {
    c.queries.push_back(equal != 0 ? equal : below(below(2) == 0 ? 3 : 20));
    c.keys.push_back(below(5) == 0 ? below(3) : below(most_keys));
  }
  for (bool* option : {&c.causal, &c.ranges, &c.relative, &c.fill, &c.gaps}) *option = below(2) == 0;
  c.columns = below(2) * below(2 * most_keys);
  c.fill_all = below(3) == 0;
  return c;
}

IndexInstance::IndexInstance(const IndexCase& c) : case_(c) {
  place_queries();
  place_keys();
  std::mt19937 random(c.heads + c.depth);
  std::normal_distribution<double> normal;
  const auto randomize = [&](const Tensor& tensor, std::int64_t first, int count) {
    for (int i = 0; i < count; ++i) write(tensor, first + i, normal(random));
  };
  std::vector<int> starts;
  std::vector<int> ends;
  for (std::size_t b = 0; b < c.keys.size(); ++b) {
    for (int key = 0; key < c.keys[b]; ++key) {
      randomize(keys_[b][key], 0, c.depth);
      *scales_[b][key] =
          (random() % 4 == 0 ? -1.0F : 1.0F) * (0.75F + static_cast<float>(random() % 512) / 1024);
    }
    for (int i = 0; i < c.queries[b]; ++i) {
      const auto token = std::ssize(starts);
      for (int head = 0; head < c.heads; ++head)
        randomize(args_.q, token * args_.q.strides[0] + head * args_.q.strides[1], c.depth);
      randomize(args_.q_s, token * args_.q_s.strides[0], c.heads);
      starts.push_back(static_cast<int>(random() % (c.keys[b] + 4)) - 2);
      ends.push_back(starts.back() + static_cast<int>(random() % (c.keys[b] + 4)) - 2);
    }
  }
  if (c.ranges) {
    starts.resize(args_.q.shape[0]);
    ends.resize(args_.q.shape[0], 1);
    args_.key_starts = arena_.integers(starts);
    args_.key_ends = arena_.integers(ends);
  }
  args_.causal = c.causal;
  args_.relative = c.relative;
  args_.fill = c.fill;
  args_.fill_all = c.fill_all;
}

void IndexInstance::place_queries() {
  const IndexCase& c = case_;
  const int gap = c.gaps ? 1 : 0;
  const std::vector<int> offsets = offsets_of(c.queries, 0);
  const int tokens = offsets.back() + 2 * gap;
  if (c.gaps || std::count(c.queries.begin(), c.queries.end(), c.queries[0]) != std::ssize(c.queries))
    args_.valid_length = arena_.integers(offsets);
  args_.q = arena_.allocate(c.dtype, {tokens, c.heads + gap, c.depth + 16 * gap});
  args_.q.shape = {tokens, c.heads, c.depth};
  args_.q_s = arena_.allocate(DType::f32, {tokens, c.heads + gap});
  args_.q_s.shape[1] = c.heads;

  const int columns = c.columns != 0 ? c.columns : *std::max_element(c.keys.begin(), c.keys.end());
  args_.out = out_memory_ = arena_.allocate(DType::f32, {tokens, columns + 3 * gap});
  args_.out.data = static_cast<float*>(out_memory_.data) + gap;
  args_.out.shape[1] = columns;
}

void IndexInstance::place_keys() {
  const IndexCase& c = case_;
  const int element = size_of(c.dtype);
  const auto batch = std::ssize(c.keys);
  keys_.resize(batch);
  scales_.resize(batch);
  if (c.page == 0) {
    const std::vector<int> offsets = offsets_of(c.keys, c.gaps ? 3 : 0);
    args_.k = arena_.allocate(c.dtype, {offsets.back(), 1, c.depth + (c.gaps ? 32 : 0)});
    args_.k.shape[2] = c.depth;
    args_.k_s = arena_.allocate(DType::f32, {offsets.back()});
    if (batch > 1 || c.gaps) args_.cache_row_offsets = arena_.integers(offsets);
    for (int b = 0; b < batch; ++b) {
      for (int row = offsets[b]; row < offsets[b + 1]; ++row) {
        keys_[b].push_back(row_at(args_.k, c.dtype, row * args_.k.strides[0] * element, c.depth));
        scales_[b].push_back(static_cast<float*>(args_.k_s.data) + row);
      }
    }
    return;
  }

  const int width = batch == 0 ? 0 : ceil_div(*std::max_element(c.keys.begin(), c.keys.end()), c.page);
  std::vector<int> order(1);
  for (const int keys : c.keys) order.resize(order.size() + ceil_div(keys, c.page));
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(1));
  const bool packed = c.dtype == DType::e4m3 && c.depth % 4 == 0 && !c.gaps;
  args_.k = packed ? arena_.allocate(DType::u8, {std::ssize(order), c.page, 1, c.depth + 4})
                   : arena_.allocate(c.dtype, {std::ssize(order), c.page, c.depth});
  if (!packed) args_.k_s = arena_.allocate(DType::f32, {std::ssize(order), c.page});
  args_.page_table = arena_.allocate(DType::i32, {batch, width});
  args_.key_lengths = arena_.integers(c.keys);
  for (int b = 0, used = 0; b < batch; used += ceil_div(c.keys[b++], c.page)) {
    for (int key = 0; key < c.keys[b]; ++key) {
      const std::int64_t page = order[used + key / c.page];
      const std::int64_t start = page * args_.k.strides[0] * element;
      write(args_.page_table, b * width + key / c.page, static_cast<double>(page));
      keys_[b].push_back(row_at(args_.k, c.dtype, start + key % c.page * c.depth * element, c.depth));
      const Tensor scales = packed ? row_at(args_.k, DType::f32, start + c.page * c.depth, c.page)
                                   : row_at(args_.k_s, DType::f32, 4 * page * c.page, c.page);
      scales_[b].push_back(static_cast<float*>(scales.data) + key % c.page);
    }
  }
}

float IndexInstance::out(int token, int column) const {
  return static_cast<float>(read(args_.out, token * args_.out.strides[0] + column));
}

void IndexInstance::poison() { std::memset(out_memory_.data, 0xFF, 4 * elements(out_memory_)); }

void IndexInstance::run_scalar_on_host(int blocks) {
  poison();
  const indexer::Call call = indexer::kOperation.check(args_);
  if (call.empty) return;
  (case_.dtype == DType::e4m3  ? run_scalar<E4M3>
   : case_.dtype == DType::f16 ? run_scalar<Half>
                               : run_scalar<BFloat16>)(call.params, blocks);
}

Fp8IndexArgs IndexInstance::on_device(const Mirror& mirror) const {
  Fp8IndexArgs args = args_;
  for (Tensor* tensor :
       {&args.q, &args.q_s, &args.k, &args.k_s, &args.out, &args.valid_length, &args.cache_row_offsets,
        &args.page_table, &args.key_lengths, &args.key_starts, &args.key_ends})
    *tensor = mirror(*tensor);
  return args;
}

void IndexInstance::run(const Config& pins, Stream stream) {
  poison();
  const Mirror mirror(arena_, stream);
  fp8_index(on_device(mirror), stream, {.pins = pins});
  mirror.download(out_memory_);
}

std::vector<int> IndexInstance::top_of_scores(int k, bool pool_rows) const {
  std::vector<int> result(args_.q.shape[0] * k, -1);
  for (int b = 0, token = 0; b < std::ssize(case_.queries); ++b) {
    for (int i = 0; i < case_.queries[b]; ++i, ++token) {
      std::vector<float> scores;
      std::vector<int> columns;
      for (int column = 0; column < args_.out.shape[1]; ++column) {
        if (std::isnan(out(token, column))) continue;
        scores.push_back(out(token, column));
        columns.push_back(column);
      }
      const int start =
          case_.ranges && case_.relative ? std::max(static_cast<int>(read(args_.key_starts, token)), 0) : 0;
      const auto in_pool = [&](int key) {
        const double page = read(args_.page_table, b * args_.page_table.strides[0] + key / case_.page);
        return static_cast<int>(page) * case_.page + key % case_.page;
      };
      int* to = &result[std::size_t{1} * token * k];
      for (const int best : topk::exact_top_k(scores, k))
        *to++ = pool_rows ? in_pool(start + columns[best]) : columns[best];
    }
  }
  return result;
}

std::vector<int> IndexInstance::top_on_host(int k, bool pool_rows, int tokens) const {
  std::vector<int> result(args_.q.shape[0] * k, -2);
  Fp8IndexArgs args = args_;
  args.out = Tensor(result.data(), DType::i32, {args.q.shape[0], k});
  args.top_k = k;
  args.pool_rows = pool_rows;
  const indexer::Call call = indexer::kOperation.check(args);
  if (call.empty) return result;
  std::vector<float> scratch(std::size_t{1} * tokens * (call.params.columns + 32));
  indexer::for_each_turn(call, scratch, [&](const indexer::SelectionParams& turn) {
    std::ranges::fill(scratch, kInfinity);
    run_scalar<E4M3>(turn.index, 3);
    for (int token = 0; token < turn.rows; ++token) {
      const topk::Row row = turn.row(token);
      const std::vector<int> best = topk::exact_top_k(std::span(row.scores, row.size), turn.k);
      for (int i = 0; i < turn.k; ++i) {
        int index[] = {i < std::ssize(best) ? best[i] : -1};
        row.translate(index);
        row.out[i] = index[0];
      }
    }
  });
  return result;
}

std::vector<int> IndexInstance::top(int k, bool pool_rows, const Config& pins, Stream stream) {
  std::vector<int> result(args_.q.shape[0] * k);
  const Mirror mirror(arena_, stream);
  const driver::Buffer indices(4 * result.size());
  driver::fill(indices.data(), 0x7F, indices.size(), stream);
  Fp8IndexArgs args = on_device(mirror);
  args.out = Tensor(indices.data(), DType::i32, {args.q.shape[0], k});
  args.top_k = k;
  args.pool_rows = pool_rows;
  Fp8IndexArgs small = args;
  small.max_seq_len = small.max_num_keys = 1;
  prepare(small, {.pins = pins}).run(args, stream);
  driver::download(result.data(), indices.data(), indices.size(), stream);
  return result;
}

void IndexInstance::work_out_answer() {
  const IndexCase& c = case_;
  answer_.assign(elements(out_memory_), NAN);
  const std::int64_t columns = args_.out.shape[1];
  for (std::int64_t token = 0; c.fill_all && token < args_.out.shape[0]; ++token)
    std::fill_n(answer_.begin() + token * args_.out.strides[0] + (c.gaps ? 1 : 0), columns, -kInfinity);
  double squares = 0;
  double scores = 0;
  for (int b = 0, token = 0; b < std::ssize(c.keys); ++b) {
    const int count = c.page != 0 ? static_cast<int>(read(args_.key_lengths, b)) : c.keys[b];
    std::vector<std::vector<double>> keys;
    for (const Tensor& key : keys_[b]) keys.push_back(values_of(key, 0, c.depth));
    for (int i = 0; i < c.queries[b]; ++i, ++token) {
      std::vector<std::vector<double>> q(c.heads);
      for (int head = 0; head < c.heads; ++head)
        q[head] = values_of(args_.q, token * args_.q.strides[0] + head * args_.q.strides[1], c.depth);
      const std::vector<double> weights = values_of(args_.q_s, token * args_.q_s.strides[0], c.heads);
      const int start = c.ranges ? std::max(static_cast<int>(read(args_.key_starts, token)), 0) : 0;
      for (int column = 0; column < columns; ++column) {
        double& answer = answer_[token * args_.out.strides[0] + (c.gaps ? 1 : 0) + column];
        const int key = column + (c.relative ? start : 0);
        if (c.fill) answer = -kInfinity;
        if (key < start || key >= count || (c.causal && key > count - c.queries[b] + i) ||
            (c.ranges && key >= read(args_.key_ends, token)))
          continue;
        answer = 0;
        for (int head = 0; head < c.heads; ++head)
          answer += weights[head] * std::max(dot(q[head].data(), keys[key].data(), c.depth), 0.0);
        answer *= *scales_[b][key];
        squares += answer * answer;
        ++scores;
      }
    }
  }
  // A handful of scores says little about their size, so the RMS that such data should have is the least.
  rms_ = std::sqrt(scores < 1000 ? std::max(squares / std::max(scores, 1.0), c.heads * c.depth / 2.0)
                                 : squares / scores);
}

std::string IndexInstance::check(double tolerance) {
  if (answer_.empty()) work_out_answer();
  const auto* const actual = static_cast<const float*>(out_memory_.data);
  for (std::size_t i = 0; i < answer_.size(); ++i) {
    const bool right = std::isnan(answer_[i])
                           ? bit_cast<u32>(actual[i]) == 0xFFFFFFFF
                           : actual[i] == answer_[i] || std::abs(actual[i] - answer_[i]) <= tolerance * rms_;
    if (!right) {
      return fmt::format("row {} of the output's memory has {} at {}, not {}; the RMS is {:.3g}; in {}",
                         i / out_memory_.strides[0], actual[i], i % out_memory_.strides[0], answer_[i], rms_,
                         case_.text());
    }
  }
  return {};
}

}  // namespace hotforge::testing
