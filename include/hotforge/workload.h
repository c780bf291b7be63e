// Lists of calls to prepare for: workload files, and models' config.json (docs/workloads.md).
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "hotforge/config.h"

namespace hotforge {

/// An int that knows whether it was assigned. If not, an engine's default takes the place of its own.
class Defaulted {
 public:
  constexpr Defaulted(int value, bool given = true) : value_(value), given_(given) {}
  constexpr operator int() const { return value_; }

  [[nodiscard]] constexpr bool given() const { return given_; }
  [[nodiscard]] constexpr int given_or(int other) const { return given_ ? value_ : other; }

 private:
  int value_;
  bool given_;
};

/// How a model is served, which its config.json does not say. 0 or an empty string takes the file's value.
struct ModelOptions {
  /// Tensor-parallel size.
  int tp = 1;
  /// Of the KV cache: "paged", "continuous", "ragged" or "dense".
  std::string layout = "paged";
  Defaulted page{16, false};
  std::string dtype;
  std::string kv_dtype;
  /// The most sequences and query tokens in one call, and the most keys in one sequence.
  Defaulted max_batch{256, false};
  Defaulted max_tokens{8192, false};
  int max_context = 0;
  /// Speculative tokens that a decode step checks besides its own.
  int draft = 0;

  /// Sizes of the whole language model, in place of the file's.
  int heads = 0;
  int kv_heads = 0;
  int depth = 0;
  int hidden = 0;
  int intermediate = 0;
  int window = 0;

  /// "vllm" or "sglang": the calls as that engine makes them, and its defaults for the options above.
  std::string engine;

  friend bool operator==(const ModelOptions&, const ModelOptions&) = default;
};

namespace detail {
struct WorkloadData;
}

/// One or more checked cases. Immutable and cheap to copy.
class HOTFORGE_API Workload {
 public:
  /// Reads a workload file, a config.json or a model's folder. Errors name the file, the case and the cause.
  static Workload read(const std::string& path, const ModelOptions& model = {});
  /// The same, from the text of either kind of file.
  static Workload parse(std::string_view text, const ModelOptions& model = {});

  /// The cases whose id starts with one of the prefixes. A prefix that matches nothing is an error.
  [[nodiscard]] Workload only(const std::vector<std::string>& prefixes) const;

  [[nodiscard]] std::size_t size() const;
  /// The parts of a model that the cases leave out or may have wrong, a sentence each.
  [[nodiscard]] const std::vector<std::string>& uncovered() const;
  /// As a workload file.
  [[nodiscard]] std::string text() const;

  /// For the library's own use.
  [[nodiscard]] const detail::WorkloadData& data() const { return *data_; }

 private:
  explicit Workload(detail::WorkloadData data);

  std::shared_ptr<const detail::WorkloadData> data_;
};

class Runtime;

/// The GPU and the caches that a workload is prepared for, checked against or run on.
struct Deployment {
  /// Names the cache files. Null means Runtime::global().
  Runtime* runtime = nullptr;
  /// A GPU that need not be here: "a100", "l40s", "h100", "h200", "b200" or "rtx5090". Empty means `device`.
  std::string target;
  /// A CUDA device ordinal. -1 takes the local rank under torchrun or Slurm, and otherwise 0.
  int device = -1;
  /// The pins that the calls pass.
  Config pins;
};

}  // namespace hotforge
