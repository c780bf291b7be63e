// The fp64 reference, and the comparison with it.
#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/tensor.h"
#include "tests/attention/harness/instance.h"

namespace hotforge::testing {
namespace {

double dot(const double* a, const double* b, int count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// Turns scores into weights, and returns the LSE.
double softmax(std::vector<double>& scores, double sink) {
  double top = sink;
  for (const double score : scores) top = std::max(top, score);
  if (top == -HUGE_VAL) {
    std::fill(scores.begin(), scores.end(), 0.0);
    return top;
  }
  double sum = std::exp(sink - top);
  for (double& score : scores) sum += score = std::exp(score - top);
  for (double& score : scores) score /= sum;
  return top + std::log(sum);
}

std::int64_t count_written(const Tensor& whole) {
  const int size = size_of(whole.dtype);
  const auto* const bytes = static_cast<const char*>(whole.data);
  std::int64_t written = 0;
  for (std::int64_t i = 0; i < elements(whole); ++i)
    written += std::memcmp(bytes + i * size, "\xFF\xFF\xFF\xFF", size) != 0 ? 1 : 0;
  return written;
}

}  // namespace

void Instance::add_reference(int batch, int kv_head, Reference& reference) const {
  const int first = std::min(first_key(batch), case_.keys[batch]);
  const std::size_t count = case_.keys[batch] - first;
  const int depth = case_.depth;
  const int value_depth = case_.value_depth.value_or(depth);
  std::vector<double> k(count * depth);
  std::vector<double> v_transposed(count * value_depth);
  const auto descale = [&](const std::vector<float>& values) -> double {
    return values.empty() ? 1 : values[(batch * case_.kv_heads + kv_head) % values.size()];
  };
  const double k_descale = descale(case_.k_descales) * descale(case_.q_descales);
  const double v_descale = descale(case_.v_descales);
  for (std::size_t j = 0; j < count; ++j) {
    const Element row{batch, first + static_cast<int>(j), kv_head, 0};
    for (int c = 0; c < depth; ++c) k[j * depth + c] = k_descale * read(args_.k, key_index(args_.k, row) + c);
    for (int c = 0; c < value_depth; ++c)
      v_transposed[c * count + j] = v_descale * read(args_.v, key_index(args_.v, row) + c);
  }

  const double scale = case_.scale ? *case_.scale : 1 / std::sqrt(depth);
  const int group = case_.heads / case_.kv_heads;
  std::vector<double> q(depth);
  std::vector<double> exact(count);
  std::vector<double> plain(count);
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    const double sink = args_.sinks ? read(args_.sinks, head) : -HUGE_VAL;
    for (int row = 0; row < case_.queries[batch]; ++row) {
      for (int c = 0; c < depth; ++c) q[c] = read(args_.q, query_index(args_.q, {batch, row, head, c}));
      for (std::size_t j = 0; j < count; ++j) {
        const Position at{batch, head, row, start(batch) + row, first + static_cast<int>(j)};
        exact[j] = plain[j] = -HUGE_VAL;
        if (!oracle_.visible(at)) continue;
        double score = scale * dot(q.data(), &k[j * depth], depth);
        if (case_.softcap > 0) score = case_.softcap * std::tanh(score / case_.softcap);
        exact[j] = oracle_.score(at, score);
        if (std::isfinite(exact[j]))
          reference.largest_score = std::max(reference.largest_score, std::abs(exact[j]));
        // Scores that overflow the dtype would make the plain error, and so the allowance, infinite.
        plain[j] = std::isfinite(rounded(case_.dtype, exact[j])) ? rounded(case_.dtype, exact[j]) : exact[j];
      }
      reference.lse.push_back(softmax(exact, sink));
      softmax(plain, sink);
      for (double& weight : plain) weight = rounded(case_.dtype, weight);
      for (int c = 0; c < value_depth; ++c) {
        const double* const column = v_transposed.data() + c * count;
        reference.out.push_back(dot(exact.data(), column, static_cast<int>(count)));
        const double plain_value =
            rounded(args_.out.dtype, dot(plain.data(), column, static_cast<int>(count)));
        reference.plain_error = std::max(reference.plain_error, std::abs(plain_value - reference.out.back()));
      }
    }
  }
}

std::string Instance::check() {
  const int batch = static_cast<int>(case_.queries.size());
  if (!reference_) {
    reference_.emplace();
    for (int b = 0; b < batch; ++b) {
      for (int kv_head = 0; kv_head < case_.kv_heads; ++kv_head) add_reference(b, kv_head, *reference_);
    }
  }
  // Each FP8 product of 32 keeps about 14 bits of the sum so far, whose terms may be larger than any score.
  const int steps = std::max(case_.depth / 32, 8);
  const double fp8_error =
      case_.e4m3_q ? 0x1p-14 * steps * std::max(reference_->largest_score, case_.sharpness) : 0;
  const double allowed = 2 * reference_->plain_error + (case_.dtype == DType::bf16 ? 5e-4 : 1e-4) + fp8_error;
  // tanh.approx keeps 11 bits.
  const double lse_allowed = 1e-4 + fp8_error + reference_->largest_score * (case_.softcap > 0 ? 5e-4 : 5e-6);
  auto expected = reference_->out.begin();
  auto expected_lse = reference_->lse.begin();
  const auto complain = [&](std::string_view name, const Element& at, double actual, double wanted,
                            double limit) {
    return fmt::format("{} of sequence {} row {} head {} column {} is {}, not {} within {:.3g}; in {}", name,
                       at.batch, at.row, at.head, at.column, actual, wanted, limit, case_.text());
  };
  for (Element at{}; at.batch < batch; ++at.batch) {
    for (at.head = 0; at.head < case_.heads; ++at.head) {
      for (at.row = 0; at.row < case_.queries[at.batch]; ++at.row, ++expected_lse) {
        for (at.column = 0; at.column < case_.value_depth.value_or(case_.depth); ++at.column, ++expected) {
          if (!(std::abs(out(at) - *expected) <= allowed))
            return complain("out", at, out(at), *expected, allowed);
        }
        if (!args_.lse) continue;
        const double actual = lse(at.batch, at.row, at.head);
        if (actual != *expected_lse && !(std::abs(actual - *expected_lse) <= lse_allowed)) {
          return complain("lse", at, actual, *expected_lse, lse_allowed);
        }
      }
    }
  }
  if (count_written(whole_out_) != (case_.fill_out ? elements(args_.out) : std::ssize(reference_->out)))
    return "out was written outside its rows; in " + case_.text();
  if (args_.lse &&
      count_written(args_.lse) != (case_.fill_lse ? elements(args_.lse) : std::ssize(reference_->lse))) {
    return "lse was written outside its rows; in " + case_.text();
  }
  return check_padding();
}

std::string Instance::check_padding() const {
  // The spare rows of ragged queries are read as the first sequence's, which starts at row 0.
  const bool ragged = case_.ragged_queries;
  for (Element at{}; at.batch < (ragged ? 1 : std::ssize(case_.queries)); ++at.batch) {
    for (at.row = ragged ? q_rows_.back() : case_.queries[at.batch]; at.row < args_.q.shape[ragged ? 0 : 1];
         ++at.row) {
      for (at.head = 0; at.head < case_.heads; ++at.head) {
        bool right = !case_.fill_lse || !args_.lse || lse(at.batch, at.row, at.head) == -HUGE_VAL;
        for (at.column = 0; case_.fill_out && at.column < case_.value_depth.value_or(case_.depth);
             ++at.column)
          right = right && out(at) == 0;
        if (!right)
          return fmt::format("padding row {} of sequence {} is not filled; in {}", at.row, at.batch,
                             case_.text());
      }
    }
  }
  return {};
}

}  // namespace hotforge::testing
