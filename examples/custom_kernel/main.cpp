// Runs both kernels of a workload, and checks some of their results: custom_kernel_example workload.json
// With HOTFORGE_SHIPPED=FILE and HOTFORGE_MODE=frozen it needs only the driver.
#include <cuda_runtime_api.h>
#include <hotforge/hotforge.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <stdexcept>
#include <vector>

namespace {

constexpr std::int64_t kSize = 4096;
constexpr int kSkipped = 77;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Random bf16 values on the GPU, with a copy on the host.
class Matrix {
 public:
  Matrix(std::int64_t rows, unsigned seed) : rows_(rows), host_(rows * kSize) {
    std::minstd_rand random(seed);
    for (std::uint16_t& bits : host_)
      bits = std::bit_cast<std::uint32_t>(static_cast<float>(random() % 256) / 128 - 1) >> 16;
    check(cudaMalloc(&device_, 2 * host_.size()));
    check(cudaMemcpy(device_, host_.data(), 2 * host_.size(), cudaMemcpyHostToDevice));
  }
  ~Matrix() { cudaFree(device_); }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;

  [[nodiscard]] hotforge::Tensor tensor() const { return {device_, hotforge::DType::bf16, {rows_, kSize}}; }
  [[nodiscard]] hotforge::Tensor first_row() const { return {device_, hotforge::DType::bf16, {kSize}}; }
  void download() { check(cudaMemcpy(host_.data(), device_, 2 * host_.size(), cudaMemcpyDeviceToHost)); }
  [[nodiscard]] double at(std::int64_t row, std::int64_t column) const {
    return std::bit_cast<float>(std::uint32_t{host_[row * kSize + column]} << 16);
  }

 private:
  std::int64_t rows_;
  std::vector<std::uint16_t> host_;
  void* device_ = nullptr;
};

// Compares a scattered element of each row.
bool report(const hotforge::Plan& plan, Matrix& result, const auto& expected) {
  result.download();
  bool right = true;
  for (std::int64_t row = 0; row < kSize; ++row) {
    const std::int64_t column = row * 37 % kSize;
    const double wanted = expected(row, column);
    right &= std::abs(result.at(row, column) - wanted) <= 0.02 * (std::abs(wanted) + 1);
  }
  std::cout << plan.config().text() << " (" << to_string(plan.origin())
            << "): " << (right ? "right\n" : "WRONG\n");
  return right;
}

bool run(const hotforge::Workload& workload) {
  const Matrix x(kSize, 1);
  const Matrix y(kSize, 2);
  const Matrix weight(1, 3);
  Matrix out(kSize, 4);

  const hotforge::Kernel matmul(workload, "matmul");
  const hotforge::KernelPlan product = matmul.prepare({x.tensor(), y.tensor(), out.tensor()});
  product.run({x.tensor(), y.tensor(), out.tensor()});
  const bool right = report(product, out, [&](std::int64_t row, std::int64_t column) {
    double sum = 0;
    for (std::int64_t k = 0; k < kSize; ++k) sum += x.at(row, k) * y.at(column, k);
    return sum;
  });

  const hotforge::Kernel rms_norm(workload, "rms_norm");
  const std::vector<hotforge::Kernel::Value> values{x.tensor(), y.tensor(), weight.first_row(), out.tensor()};
  rms_norm(values);
  const bool normed = report(rms_norm.prepare(values), out, [&](std::int64_t row, std::int64_t column) {
    const auto sum = [&](std::int64_t k) { return x.at(row, k) + y.at(row, k); };
    double squares = 0;
    for (std::int64_t k = 0; k < kSize; ++k) squares += sum(k) * sum(k);
    return weight.at(0, column) * sum(column) / std::sqrt(squares / kSize);
  });
  return right && normed;
}

}  // namespace

int main(int count, char** arguments) {
  try {
    if (count != 2) throw std::runtime_error("usage: custom_kernel_example WORKLOAD");
    const hotforge::Workload workload = hotforge::Workload::read(arguments[1]);
    if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
      std::cout << "There is no GPU, so nothing ran.\n";
      return kSkipped;
    }
    const bool right = run(workload);
    std::cout << hotforge::Runtime::global().counters().compiles << " kernels compiled\n";
    return right ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
