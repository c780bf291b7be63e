// A model, and the workload cases that operations add for it.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "framework/case_reader.h"
#include "hotforge/workload.h"

namespace hotforge {

enum class ServingEngine { none, vllm, sglang };

/// What one tensor-parallel rank runs.
struct Model {
  /// A kind of causal attention call. With neither a window nor a chunk it sees every earlier key.
  struct Layer {
    int heads = 0;
    int kv_heads = 0;
    int depth = 0;
    int v_depth = 0;
    int window = 0;
    int chunk = 0;
    double softcap = 0;
    bool sinks = false;
    int page = 0;

    friend bool operator==(const Layer&, const Layer&) = default;
  };
  /// DeepSeek's attention. Prompts have the projected depths, and other calls those of the cache's rows.
  struct Latent {
    int heads = 0;
    /// Over all tensor-parallel ranks.
    int all_heads = 0;
    int depth = 0;
    int v_depth = 0;
    int prompt_depth = 0;
    int prompt_v_depth = 0;
    /// The keys that each query reads; 0 for all.
    int top_k = 0;
    int page = 0;
    /// False if only its prompts are covered.
    bool absorbed = true;
  };
  /// Whether the tokens of an image see each other, and if so, whether a window still limits them.
  enum class Images { causal, whole, within_window };
  /// A vision encoder. Each image is a sequence of patches that all see one another.
  struct Tower {
    int heads = 0;
    int kv_heads = 0;
    int depth = 0;
    /// 0 if images keep their own sizes.
    int patches = 0;
    /// Not 0 if some layers make each window of an image a sequence.
    int window_patches = 0;
  };
  /// An NVFP4 weight matrix.
  struct Matrix {
    std::string name;
    std::int64_t n = 0;
    std::int64_t k = 0;
  };

  ServingEngine engine = ServingEngine::none;
  /// The KV cache's, as cases spell it.
  std::string layout;
  std::string dtype;
  /// Empty if it is the same.
  std::string kv_dtype;
  int context = 0;
  int max_batch = 0;
  int max_tokens = 0;
  int draft = 0;

  std::vector<Layer> layers;
  /// The most sequences in an attention call, where the engine cuts them into chunks; otherwise 0.
  int max_pieces = 0;
  Images images = Images::causal;
  std::optional<Latent> latent;
  std::optional<Tower> tower;

  /// 0 without an indexer.
  int index_heads = 0;
  int index_depth = 0;
  /// The keys that it chooses for each query; 0 if top_k cannot.
  int index_top_k = 0;

  std::vector<Matrix> matrices;
  std::vector<std::string> uncovered;
};

/// Gathers the cases of each kind of call.
class ModelCases {
 public:
  enum class Steps { all, even, prefill, decode };

  explicit ModelCases(const Model& model) : model(model) {}

  /// `name`, with a number from its second use on, so that ids stay distinct.
  std::string unique(const std::string& name);
  /// Adds a kind of call, most valuable case first. With `limits`, they stand for every size.
  void add(std::vector<Json> cases, const Json& limits);
  /// The same for `keys` with each of a spread of batches. `limits` replaces any of the model's.
  void add_batches(const std::string& name, const Json& keys, Steps steps,
                   const Json& limits = Json::object());
  /// The same for `keys` with a spread of the images that the tower takes.
  void add_images(const std::string& name, const Json& keys);

  const Model& model;
  /// Cases with nothing to tune, which come last.
  std::vector<Json> untuned;

 private:
  friend Json model_cases(const Model& model);

  std::vector<std::vector<Json>> kinds_;
  std::map<std::string, int> uses_;
};

/// A modest spread of cases to tune, most valuable first.
Json model_cases(const Model& model);

}  // namespace hotforge
