// An attention problem, and the kernel families that solve it.
#pragma once

#include <memory>
#include <vector>

#include "templates/attention/call.h"
#include "templates/attention/mask_expression.h"
#include "templates/case_reader.h"
#include "templates/family.h"
#include "templates/source_writer.h"

namespace hotforge::attention {

enum class Operand { dense, ragged, continuous, paged };

/// What shapes the test data and the timing without being compiled in.
struct Scenario {
  Operand operand = Operand::dense;
  std::vector<BatchGroup> batch;
  float softcap = 0;
  bool sinks = false;
  bool lse = false;
  /// As in AttentionArgs. Launchers take the count from there, as a plan may be run with another.
  int partitions = 0;
  /// The call's bound, where it is above the batch's lengths.
  int max_keys = 0;
};

class AttentionProblem final : public Problem {
 public:
  /// The mask's tensors and functors are kept without their memory.
  AttentionProblem(const Variant& variant, const Mask& mask, Scenario scenario);

  [[nodiscard]] const Variant& compiled() const { return variant_; }
  [[nodiscard]] const Mask& mask() const { return mask_; }
  [[nodiscard]] const Scenario& scenario() const { return scenario_; }
  /// Rounded up as in the bucket, so that a default config depends on the bucket alone.
  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  [[nodiscard]] Reach reach() const { return reach_of(mask_); }

  [[nodiscard]] std::string_view op() const override { return "attention"; }
  [[nodiscard]] std::string variant() const override;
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
  Mask mask_;
  Scenario scenario_;
  Sizes sizes_;
};

/// The exact bounds of a batch.
Sizes sizes_of(const std::vector<BatchGroup>& batch);

std::shared_ptr<const Problem> read_case(CaseReader& reader);

/// Starts a kernel's source with Element, KvElement, Output, Mask, kHeads, kGroup, kDepth, kValueDepth,
/// kPage, kSoftcap and kAnyScale.
SourceWriter write_variant(std::string_view kernel, const AttentionProblem& problem);

/// Why the tensor-core kernels cannot take a variant; empty if they can.
std::string tensor_core_obstacle(const Variant& variant);

using AttentionFamily = Family<AttentionProblem>;
using AttentionLauncher = LauncherFor<AttentionArgs>;

extern const AttentionFamily kFa3Family;
extern const AttentionFamily kFa2Family;
extern const AttentionFamily kDecodeFamily;
extern const AttentionFamily kNaiveFamily;
/// Only for batch-invariant variants, which no family but this and the naive one takes.
extern const AttentionFamily kInvariantFamily;

/// Fastest first, for prompts.
std::span<const AttentionFamily* const> families();

/// The family that mha_sm90 runs on Hopper.
std::string_view sm90_family(const AttentionArgs& args, const Config& pins);

}  // namespace hotforge::attention
