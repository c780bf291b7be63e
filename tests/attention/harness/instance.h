// One attention call, built on the host with garbage in all the memory that it must not depend on.
#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "hotforge/attention.h"
#include "tests/attention/harness/masks.h"
#include "tests/support/problems.h"

namespace hotforge::testing {

using attention::Operand;

enum class Strides {
  contiguous,
  /// Heads outside rows, as in [B, H, S, D].
  transposed,
  /// K and V side by side in one buffer, and gaps between the rows of Q and of the output.
  interleaved,
  /// Every tensor starts one element past a 16-byte boundary.
  misaligned,
};

/// An element of Q, K or V. `row` counts within the sequence.
struct Element {
  int batch;
  int row;
  int head;
  int column;
};

struct Case {
  std::vector<int> queries{};
  /// The new tokens included.
  std::vector<int> keys{};
  TestMask mask{};
  DType dtype = DType::f16;
  std::optional<DType> out_dtype{};
  int heads = 8;
  int kv_heads = 2;
  int depth = 128;
  std::optional<int> value_depth{};
  Operand operand = Operand::dense;
  int page = 16;
  bool ragged_queries = false;
  Strides strides = Strides::contiguous;
  bool lengths_exclude_new = false;
  /// For cross attention.
  std::vector<int> new_keys{};
  bool top_left = false;
  std::optional<float> scale{};
  float softcap = 0;
  std::vector<float> sinks{};
  bool fp32_sinks = true;
  bool lse = true;
  double garbage = NAN;
  /// Empty functions give signed random values; Q's are multiplied by `sharpness`.
  std::function<double(const Element&)> q{};
  std::function<double(const Element&)> k{};
  std::function<double(const Element&)> v{};
  double sharpness = 1;
  unsigned seed = 1;
  bool e4m3_kv = false;
  /// For e4m3, repeated over [B, Hkv]. A single value is passed with strides of 0, and none as no tensor.
  std::vector<float> k_descales{};
  std::vector<float> v_descales{};
  /// With e4m3_kv.
  bool e4m3_q = false;
  std::vector<float> q_descales{};
  int partitions = 0;
  bool batch_invariant = false;
  /// Further rows of ragged queries that belong to no sequence.
  int spare_rows = 0;
  bool fill_out = false;
  bool fill_lse = false;

  [[nodiscard]] std::string text() const;
};

/// The same call over a mirror of its tensors' arena.
AttentionArgs on_device(AttentionArgs args, const Mirror& mirror);

class Instance {
 public:
  explicit Instance(Case description);

  [[nodiscard]] const Case& description() const { return case_; }
  /// The arguments, over host memory.
  [[nodiscard]] const AttentionArgs& args() const { return args_; }
  [[nodiscard]] Arena& arena() { return arena_; }
  /// The arguments over a mirror of the arena.
  [[nodiscard]] AttentionArgs args(const Mirror& mirror) const { return on_device(args_, mirror); }

  /// Runs flash_attention on the GPU and brings the results back.
  void run(const Config& pins, Stream stream);
  /// Fills the host's outputs with poison again.
  void poison();

  [[nodiscard]] double out(const Element& at) const;
  [[nodiscard]] double lse(int batch, int row, int head) const;

  /// What is wrong with the host's outputs, if anything. Each element is compared with an fp64 reference,
  /// and may be off by twice the largest error of plain attention in the same dtype, plus a small constant.
  /// All else in the output buffers must still be poison, but for the padding that the case has filled.
  [[nodiscard]] std::string check();

 private:
  /// Where a key lies in K and V.
  struct Place {
    int outer;
    int row;
  };
  struct Reference {
    std::vector<double> out;
    std::vector<double> lse;
    double plain_error = 0;
    double largest_score = 0;
  };

  Tensor allocate_rows(DType dtype, std::vector<std::int64_t> shape, Tensor& whole);
  Tensor allocate_descale(const std::vector<float>& values);
  void place_queries();
  std::vector<std::int64_t> place_keys(std::mt19937& random);
  void fill(std::mt19937& random);
  [[nodiscard]] int start(int batch) const;
  [[nodiscard]] int first_key(int batch) const;
  [[nodiscard]] std::int64_t query_index(const Tensor& tensor, const Element& at) const;
  [[nodiscard]] std::int64_t key_index(const Tensor& tensor, const Element& at) const;
  [[nodiscard]] std::int64_t lse_index(int batch, int row, int head) const;
  [[nodiscard]] std::string check_padding() const;
  void add_reference(int batch, int kv_head, Reference& reference) const;

  Case case_;
  Arena arena_;
  MaskOracle oracle_;
  AttentionArgs args_;
  /// The buffer that `args_.out` is a view of.
  Tensor whole_out_;
  std::vector<int> q_rows_;
  std::vector<std::vector<Place>> places_;
  std::optional<Reference> reference_;
};

}  // namespace hotforge::testing
