// The indexer as the runtime and the tuner see it.
#pragma once

#include <span>
#include <vector>

#include "templates/case_reader.h"
#include "templates/family.h"
#include "templates/fp8_index/call.h"

namespace hotforge::indexer {

/// `range` gives each token a key range of its own; test data makes it the causal one.
enum class MaskKind { none, causal, range };

/// What test data for a problem looks like. None of it is compiled in.
struct Scenario {
  std::vector<BatchGroup> batch;
  MaskKind mask = MaskKind::none;
  bool fill = false;
  /// The call's bound, where it is above the batch's lengths.
  int max_keys = 0;
};

Sizes sizes_of(const std::vector<BatchGroup>& batch);

class IndexProblem final : public Problem {
 public:
  IndexProblem(const Variant& variant, Scenario scenario);

  [[nodiscard]] const Variant& compiled() const { return variant_; }
  [[nodiscard]] const Scenario& scenario() const { return scenario_; }
  /// Rounded up to the bucket's.
  [[nodiscard]] const Sizes& sizes() const { return sizes_; }

  [[nodiscard]] std::string_view op() const override { return "fp8_index"; }
  [[nodiscard]] std::string variant() const override { return describe(variant_); }
  [[nodiscard]] Bucket bucket() const override;
  [[nodiscard]] Work work() const override;
  void write_case(nlohmann::ordered_json& object) const override;
  [[nodiscard]] Selection select(const Gpu& gpu, const Config& pins) const override;
  [[nodiscard]] jit::Source source(const Gpu& gpu, const Config& config) const override;
  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Gpu& gpu, const Config& config,
                                                   const driver::Module& module) const override;
  [[nodiscard]] std::unique_ptr<Exercise> exercise(const ExerciseSetup& setup) const override;

 private:
  Variant variant_;
  Scenario scenario_;
  Sizes sizes_;
};

using IndexFamily = Family<IndexProblem>;
using IndexLauncher = LauncherFor<Fp8IndexArgs>;

extern const IndexFamily kWgmmaFamily;
extern const IndexFamily kScalarFamily;
extern const IndexFamily kTcgen05Family;

/// In the order in which they are offered.
std::span<const IndexFamily* const> families();

std::shared_ptr<const Problem> read_case(CaseReader& reader);

}  // namespace hotforge::indexer
