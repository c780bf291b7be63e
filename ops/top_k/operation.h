// Top-k on the host: what is compiled in, and what chooses the config.
#pragma once

#include "framework/declaration.h"
#include "hotforge/top_k.h"
#include "templates/top_k/layout.cuh"

namespace hotforge::topk {

/// These keep the grid and every index within 31 bits.
constexpr int kMaxRows = 1 << 26;
constexpr int kMaxKeys = (1 << 30) - 1;
constexpr int kLeastRoom = 1024;

/// Ranges, page tables and k itself are run-time values.
struct Variant {
  /// The largest k: a power of two.
  int room = kLeastRoom;

  friend bool operator==(const Variant&, const Variant&) = default;
};

struct Sizes {
  std::int64_t rows = 0;
  /// A bound on any row's range.
  std::int64_t keys = 0;
};

struct Call {
  Variant variant;
  Sizes sizes;
  bool empty = false;
  Params params;
};

struct TopKProblem {
  using Args = TopKArgs;
  using Call = topk::Call;

  Variant variant;
  Sizes sizes;
  int rows = 1;
  int keys = 0;
  int k = 1;
  /// The bound that the call passes, if it is above `keys`.
  int max_keys = 0;
  /// The last row has `keys` scores, and each earlier one has one fewer.
  bool causal = false;
  /// 0 without a page table.
  int page = 0;

  [[nodiscard]] int keys_of(int row) const { return causal ? std::max(keys - (rows - 1 - row), 0) : keys; }
};

extern const Declared<TopKProblem>& kOperation;
extern const Family<TopKProblem> kHistogram;

/// Refuses a k that is out of range. `name` is the argument's.
Variant variant_for(std::string_view name, int k);
Call check(const TopKArgs& args);
void make_test_inputs(const TopKProblem& problem, TopKArgs args, TestData& data);

/// For a config of kHistogram: its settings, and a launch of its kernel over any parameters that give rows.
Settings settings_of(const Config& config);
class RowLauncher {
 public:
  RowLauncher(const Variant& variant, const Config& config, const driver::Module& module, const char* entry);
  void operator()(int rows, Stream stream, const void* params) const;

 private:
  Settings settings_;
  driver::Kernel kernel_;
};

/// The indices of the best k scores by the definition, in rising order; all of them if there are fewer.
std::vector<int> exact_top_k(std::span<const float> scores, int k);

}  // namespace hotforge::topk
