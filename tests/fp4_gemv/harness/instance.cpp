#include "tests/fp4_gemv/harness/instance.h"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <cstring>
#include <random>

#include "framework/test_data.h"

namespace hotforge::testing {

double code_value(int code) {
  constexpr std::array kSizes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return code < 8 ? kSizes.at(code) : -kSizes.at(code - 8);
}

double scale_value(int byte) {
  const int exponent = byte >> 3 & 15;
  const int mantissa = byte & 7;
  if (exponent == 15 && mantissa == 7) return std::nan("");
  return exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
}

GemvInstance::GemvInstance(const GemvCase& c) : exact(c.exact), padding_(c.padding) {
  args.a = matrix(c.dtype, c.m, c.k);
  args.packed = unwritten(DType::u8, c.n, c.k / 2);
  args.scales = unwritten(DType::e4m3, c.n, c.k / 16);
  args.out = unwritten(c.out_dtype, c.m, c.n);
  for (int m = 0; exact && m < c.m; ++m) {
    for (int k = 0; k < c.k; ++k)
      write(args.a, m * args.a.strides[0] + k, static_cast<int>(random_() % 5) - 2);
  }
  constexpr std::array<std::uint8_t, 4> kHalves{0x30, 0x38, 0x3C, 0x40};
  for (int n = 0; n < c.n; ++n) {
    for (int i = 0; i < c.k / 16; ++i) {
      const std::uint64_t codes = random_();
      std::memcpy(&byte(args.packed, n, 8 * i), &codes, sizeof(codes));
      const std::uint64_t bits = random_();
      byte(args.scales, n, i) = exact ? kHalves.at(bits % 4) : (bits & 0x80) | (bits >> 8) % 0x48;
    }
  }
}

Tensor GemvInstance::unwritten(DType dtype, int rows, int columns) {
  Tensor tensor = arena.allocate(dtype, {rows, padding_ + columns});
  if (rows > 0 && columns > 0)
    tensor.data = static_cast<std::byte*>(tensor.data) + std::ptrdiff_t{padding_} * size_of(dtype);
  tensor.shape[1] = columns;
  return tensor;
}

Tensor GemvInstance::matrix(DType dtype, int rows, int columns) {
  const Tensor tensor = unwritten(dtype, rows, columns);
  std::normal_distribution<double> normal;
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < columns; ++i) write(tensor, row * tensor.strides[0] + i, normal(random_));
  }
  return tensor;
}

Tensor GemvInstance::vector(DType dtype, int size) { return {matrix(dtype, 1, size).data, dtype, {size}}; }

std::uint8_t& GemvInstance::byte(const Tensor& matrix, int row, int column) {
  return static_cast<std::uint8_t*>(matrix.data)[row * matrix.strides[0] + column];
}

void GemvInstance::fill(double activation, int codes, int scale) const {
  for (int k = 0; k < args.a.shape[1]; ++k) {
    for (int m = 0; m < args.a.shape[0]; ++m) write(args.a, m * args.a.strides[0] + k, activation);
    for (int n = 0; n < args.packed.shape[0]; ++n) {
      byte(args.packed, n, k / 2) = codes;
      byte(args.scales, n, k / 16) = scale;
    }
  }
}

Fp4GemvArgs on_gpu(const Fp4GemvArgs& args, const Mirror& mirror) {
  Fp4GemvArgs device = args;
  for (Tensor* tensor : {&device.a, &device.packed, &device.scales, &device.out, &device.global_scale,
                         &device.bias, &device.residual})
    *tensor = mirror(*tensor);
  device.epilogue = mirror(args.epilogue);
  return device;
}

void GemvInstance::run(const Config& config, Stream stream) {
  residual_.clear();
  for (int m = 0; args.residual && m < args.residual.shape[0]; ++m) {
    for (int n = 0; n < args.residual.shape[1]; ++n)
      residual_.push_back(read(args.residual, m * args.residual.strides[0] + n));
  }
  const Mirror mirror(arena, stream);
  fp4_gemv(on_gpu(args, mirror), stream, {.pins = config});
  mirror.download(args.out);
  for (const Functor::Field& field : args.epilogue.fields()) mirror.download(field.tensor);
}

std::string GemvInstance::check_element(int m, int n, double sum, double size) const {
  double scale = args.multiplier;
  if (const Tensor& global = args.global_scale)
    scale *= read(global, global.shape[0] == 1 ? 0 : n * global.strides[0]);
  double expected = sum * scale;
  // Sixteen fp32 roundings of the terms' total size, and of each later step's.
  double allowed = exact ? 0 : 0x1p-20 * size * std::abs(scale);
  const auto step = [&](double value) {
    allowed += 0x1p-20 * std::abs(value);
    expected = value;
  };
  if (args.bias) step(expected + read(args.bias, n * args.bias.strides[0]));
  if (args.silu) step(expected / (1 + std::exp(-expected)));
  if (args.residual) step(expected + residual_.at(m * args.out.shape[1] + n));
  if (epilogue) step(epilogue(m, n, expected));
  if (allowed == 0) {
    expected = rounded(args.out.dtype, expected);
  } else {
    allowed += unit_roundoff(args.out.dtype) * std::abs(expected) + 0x1p-25;
  }
  if (std::isnan(expected) ? std::isnan(out(m, n)) : std::abs(out(m, n) - expected) <= allowed) return {};
  return fmt::format("out[{}, {}] is {}, not {} within {}", m, n, out(m, n), expected, allowed);
}

std::string GemvInstance::check() const {
  const auto tokens = static_cast<int>(args.a.shape[0]);
  const auto depth = static_cast<std::size_t>(args.a.shape[1]);
  std::vector<std::vector<double>> a(tokens, std::vector<double>(depth));
  for (int m = 0; m < tokens; ++m) {
    for (int k = 0; k < args.a.shape[1]; ++k) a[m][k] = read(args.a, m * args.a.strides[0] + k);
    for (int i = 1; i <= padding_; ++i) {
      if (!std::isnan(out(m, -i))) return fmt::format("the padding before row {} was written", m);
    }
  }
  // Tables, as a large layer has tens of millions of weights.
  std::array<double, 16> codes{};
  std::array<double, 256> scales{};
  for (int i = 0; i < 256; ++i) {
    codes.at(i % 16) = code_value(i % 16);
    scales.at(i) = scale_value(i);
  }
  std::vector<double> weights(depth);
  for (int n = 0; n < args.packed.shape[0]; ++n) {
    const std::uint8_t* const packed = depth == 0 ? nullptr : &byte(args.packed, n, 0);
    for (std::size_t k = 0; k < depth; k += 2) {
      const double scale = scales[byte(args.scales, n, static_cast<int>(k / 16))];
      weights[k] = scale * codes[packed[k / 2] & 15];
      weights[k + 1] = scale * codes[packed[k / 2] >> 4];
    }
    for (int m = 0; m < tokens; ++m) {
      double sum = 0;
      double size = 0;
#pragma omp simd reduction(+ : sum, size)
      for (std::size_t k = 0; k < depth; ++k) {
        sum += a[m][k] * weights[k];
        size += std::abs(a[m][k] * weights[k]);
      }
      if (std::string complaint = check_element(m, n, sum, size); !complaint.empty()) return complaint;
    }
  }
  return {};
}

void set_every_code_and_scale(GemvInstance& instance) {
  const Fp4GemvArgs& args = instance.args;
  instance.fill(0, 0, 0);
  for (int j = 0; j < 16; ++j) write(args.a, j * args.a.strides[0] + j, 1);
  for (int scale = 0; scale < 256; ++scale) {
    GemvInstance::byte(args.scales, scale, 0) = scale;
    for (int k = 0; k < 16; ++k)
      GemvInstance::byte(args.packed, scale, k / 2) |= (k + scale) % 16 << k % 2 * 4;
  }
}

}  // namespace hotforge::testing
