// A random call of append_kv over host memory, and its answer by the definition.
#pragma once

#include <random>
#include <string>

#include "ops/append_kv/operation.h"
#include "tests/support/arena.h"

namespace hotforge::testing {

/// The seed chooses all that is not compiled in: the kind of cache, lengths, strides, and which lengths,
/// slots, pages and positions are out of range.
class AppendInstance {
 public:
  AppendInstance(const append::Variant& variant, unsigned seed, int most_tokens = 9);

  /// Runs on the GPU, and brings the outputs back.
  void run(Stream stream);
  /// What is wrong with the outputs, or nothing. It looks at every element, written or not.
  [[nodiscard]] std::string check() const;

  AppendKvArgs args;

 private:
  struct Output {
    const char* name;
    /// With any padding.
    Tensor memory;
    std::vector<double> expected;
  };

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  Tensor rows(DType dtype, std::vector<std::int64_t> shape, const char* output = nullptr);
  Tensor tokens(DType dtype, const std::vector<int>& counts, int heads, int depth, Tensor& offsets);
  void make_cache(int batch, int room);
  /// Where a key belongs, as an offset in a cache; -1 if nowhere.
  [[nodiscard]] std::int64_t place(const Tensor& cache, int b, int key) const;
  void expect_row(const Tensor& from, std::int64_t source, const Tensor& to, std::int64_t target, int rotary,
                  int position, double descale);
  void expect(const Tensor& tensor, std::int64_t index, double value);
  void work_out(const std::vector<int>& keys, const std::vector<int>& queries);

  append::Variant variant_;
  unsigned seed_;
  std::mt19937 random_;
  Arena arena_;
  std::vector<Output> outputs_;
};

}  // namespace hotforge::testing
