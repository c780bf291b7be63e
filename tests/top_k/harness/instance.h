// A random call of top_k over host memory, and its answer by the definition.
#pragma once

#include <optional>
#include <random>
#include <string>

#include "ops/top_k/operation.h"
#include "tests/support/arena.h"

namespace hotforge::testing {

/// How a row's scores are drawn.
enum class Scores {
  normal,
  narrow,    ///< Within a thousandth of 100.
  adjacent,  ///< A few hundred neighbouring floats.
  rounded,   ///< To bf16.
  levels,    ///< Five values.
  equal,
  zeros,  ///< Mostly zeros of both signs, among subnormals.
  rising,
  falling,
  heavy,       ///< Log-normal, over many exponents.
  masked,      ///< Mostly -inf or -1e30.
  infinite,    ///< Many of both infinities.
  mostly_nan,  ///< Of both signs, with any payload.
  any_bits,
  unlike_sample,  ///< The places that the kernel samples hold scores far from the rest.
};
constexpr int kKindsOfScores = static_cast<int>(Scores::unlike_sample) + 1;

struct TopKSpec {
  int rows = kKindsOfScores;
  /// Each row's range has a length between these.
  int shortest = 0;
  int longest = 0;
  int k = 1;
  /// By default, the rows take each kind in turn.
  std::optional<Scores> scores;
  /// Ranges, sequences and table entries may be any integers.
  bool wild = false;
};

/// The seed chooses the rest: strides, alignment, which ranges are given, and the page table. Every score
/// outside a range is +inf, which would win if it were read.
class TopKInstance {
 public:
  TopKInstance(const TopKSpec& spec, unsigned seed);

  /// Runs on the GPU, and brings the output back.
  void run(Stream stream, const Config& pins);
  /// What is wrong with the output or the memory around it, or nothing. Then poisons it for another run.
  [[nodiscard]] std::string check();

  TopKArgs args;

 private:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  int any_integer();
  void draw(Scores kind, std::span<float> scores);
  void make_table();
  [[nodiscard]] int pool_row(int row, int index) const;

  TopKSpec spec_;
  unsigned seed_;
  std::mt19937 random_;
  Arena arena_;
  std::optional<Mirror> mirror_;
  /// With padding around each row.
  Tensor out_memory_;
  std::vector<int> expected_;
};

}  // namespace hotforge::testing
