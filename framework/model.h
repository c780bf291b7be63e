// A model, and the workload cases that operations add for it.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "framework/case_reader.h"
#include "hotforge/workload.h"

namespace hotforge {

/// What one tensor-parallel rank runs.
struct Model {
  /// A kind of causal attention layer. With neither size it sees every earlier key.
  struct Layer {
    int window = 0;
    int chunk = 0;
  };
  /// An NVFP4 weight matrix.
  struct Matrix {
    std::string name;
    std::int64_t n = 0;
    std::int64_t k = 0;
  };

  std::string dtype;
  /// Empty if it is the same.
  std::string kv_dtype;
  int context = 0;

  std::vector<Layer> layers;
  int heads = 0;
  int kv_heads = 0;
  int depth = 0;
  double softcap = 0;
  bool sinks = false;

  /// 0 without an indexer.
  int index_heads = 0;
  int index_depth = 0;

  std::vector<Matrix> matrices;
  std::vector<std::string> uncovered;
};

/// Gathers the cases of each kind of call.
class ModelCases {
 public:
  enum class Steps { all, even, prefill, decode };

  ModelCases(const Model& model, const ModelOptions& options) : model(model), options(options) {}

  /// The KV cache's, as cases spell it.
  [[nodiscard]] std::string layout() const;
  /// Adds a kind of call, most valuable case first. With `limits`, they stand for every size.
  void add(std::vector<Json> cases, const Json& limits);
  /// The same for `keys` with each of a spread of batches.
  void add_batches(const std::string& name, const Json& keys, Steps steps);

  const Model& model;
  const ModelOptions& options;
  /// Cases with nothing to tune, which come last.
  std::vector<Json> untuned;

 private:
  friend Json model_cases(const Model& model, const ModelOptions& options);

  std::vector<std::vector<Json>> kinds_;
};

/// A modest spread of cases to tune, most valuable first.
Json model_cases(const Model& model, const ModelOptions& options);

}  // namespace hotforge
