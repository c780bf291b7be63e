// Indexer inputs on the host, and their answer in fp64.
#pragma once

#include <string>
#include <vector>

#include "hotforge/fp8_index.h"
#include "tests/support/arena.h"

namespace hotforge::testing {

struct IndexCase {
  std::vector<int> queries;
  std::vector<int> keys;
  int heads = 64;
  int depth = 128;
  DType dtype = DType::e4m3;
  /// 0 for ragged keys. Pages of e4m3 keys are packed, if their scales can be aligned.
  int page = 0;
  bool causal = false;
  /// Gives each token a random range, some of them empty or past the keys.
  bool ranges = false;
  bool relative = false;
  bool fill = false;
  /// 0 for as many as the longest sequence has keys.
  int columns = 0;
  /// Leaves gaps between the rows of q, q_s, k and out, and spare tokens after the last sequence's.
  bool gaps = false;
  bool fill_all = false;

  [[nodiscard]] std::string text() const;
};

/// A case of a few short sequences, with every option drawn from the seed.
IndexCase random_index_case(unsigned seed, int heads, int depth, int page, int most_keys);

/// Signed random data. Memory that no token should see is NaN, and spare table entries are -1.
class IndexInstance {
 public:
  explicit IndexInstance(const IndexCase& c);

  /// In host memory. Tests may change the data before the first check().
  [[nodiscard]] const Fp8IndexArgs& args() const { return args_; }
  [[nodiscard]] float out(int token, int column) const;

  /// Both poison the output first.
  void run_scalar_on_host(int blocks);
  void run(const Config& pins, Stream stream);
  [[nodiscard]] Fp8IndexArgs on_device(const Mirror& mirror) const;
  [[nodiscard]] Arena& arena() { return arena_; }

  /// What is wrong with the output or the memory around it, or nothing. Errors may be `tolerance` times the
  /// RMS score.
  [[nodiscard]] std::string check(double tolerance);

  /// What top_k should give, row by row, from the scores of the last run. Those must be whole and unfilled.
  [[nodiscard]] std::vector<int> top_of_scores(int k, bool pool_rows) const;
  /// What it does give: in turns of about so many tokens on the host, and in the smallest workspace on a GPU.
  [[nodiscard]] std::vector<int> top_on_host(int k, bool pool_rows, int tokens) const;
  [[nodiscard]] std::vector<int> top(int k, bool pool_rows, const Config& pins, Stream stream);

 private:
  void place_queries();
  void place_keys();
  void poison();
  void work_out_answer();

  IndexCase case_;
  Arena arena_;
  Fp8IndexArgs args_;
  /// The memory under args_.out.
  Tensor out_memory_;
  /// Where each sequence's keys and scales are.
  std::vector<std::vector<Tensor>> keys_;
  std::vector<std::vector<float*>> scales_;
  /// As out_memory_; NaN where nothing may be written.
  std::vector<double> answer_;
  double rms_ = 0;
};

}  // namespace hotforge::testing
