// The batch-invariant family. A sequence's own query count chooses its kernel, and nothing that shapes a sum
// depends on the batch or can be tuned: up to 16 queries decode with fixed cuts, and more are never cut.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>

#include "templates/attention/decode/family.h"

namespace hotforge::attention::decode {
namespace {

// A family with its problem and config.
struct Kernel {
  const AttentionFamily* family;
  AttentionProblem problem;
  Config config;
};

// Plans are shared by windows and chunks of about one size, so the exact size must not choose a config.
Mask typical(const Mask& mask) {
  const auto span =
      static_cast<int>(std::min<std::int64_t>(Bucket::round(reach_of(mask).span()), kMaxLength));
  return transform(mask, [&](const Mask::Node& node) {
    if (node.kind == Mask::Kind::window) return Mask::window(span - 1, span == 0 ? 1 : 0);
    return node.kind == Mask::Kind::chunked ? Mask::chunked(std::max(span, 1), node.first) : mask_of(node);
  });
}

// The first of the families that applies, with its default for one batch that stands for all.
std::optional<Kernel> kernel_for(std::initializer_list<const AttentionFamily*> families,
                                 const Variant& variant, const Mask& mask, const Scenario& scenario,
                                 const Gpu& gpu) {
  const AttentionProblem standard(variant, typical(mask), scenario);
  for (const AttentionFamily* family : families) {
    if (!family->obstacle(standard, gpu).empty()) continue;
    return Kernel{family, AttentionProblem(variant, mask, scenario),
                  select_among<AttentionProblem>({&family, 1}, standard, gpu, {}).candidates.front()};
  }
  return std::nullopt;
}

Config token_config(const AttentionProblem& problem, const Gpu& gpu) {
  return kernel_for({&kDecodeFamily}, problem.compiled(), problem.mask(), {.batch = {{64, 1, 4096}}}, gpu)
      .value()
      .config;
}

std::optional<Kernel> prompt_kernel(const AttentionProblem& problem, const Gpu& gpu) {
  Variant variant = problem.compiled();
  variant.batch_invariant = false;
  variant.prompts_only = true;
  return kernel_for({&kFa3Family, &kFa2Family}, variant, problem.mask(),
                    {.batch = {{4, 4096, 4096}}, .partitions = 1}, gpu);
}

class InvariantLauncher final : public AttentionLauncher {
 public:
  InvariantLauncher(const AttentionProblem& problem, const Gpu& gpu, const driver::Module& module)
      : variant_(problem.compiled()), tokens_(variant_, token_config(problem, gpu), gpu, module) {
    if (const auto kernel = prompt_kernel(problem, gpu))
      prompts_ = kernel->family->launcher(kernel->problem, gpu, kernel->config, module);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return std::max(tokens_.workspace_bytes(), prompts_ ? prompts_->workspace_bytes() : 0);
  }

  void launch(const AttentionArgs& args, Stream stream, std::byte* workspace) const override {
    const Call call = check_call(args, variant_);
    if (call.empty()) return;
    // By the shapes, since a caller's bound may be too low.
    const bool both = prompts_ && call.query_room > kDecodeQueries;
    tokens_.launch(args, call, both ? kDecodeQueries : kMaxLength, stream, workspace);
    if (!both) return;
    AttentionArgs uncut = args;
    uncut.batch_invariant = false;
    uncut.partitions = 1;
    uncut.fill_out = uncut.fill_lse = false;
    static_cast<const AttentionLauncher&>(*prompts_).launch(uncut, stream, workspace);
  }

 private:
  Variant variant_;
  DecodeLauncher tokens_;
  std::unique_ptr<Launcher> prompts_;
};

// One program holds both kernels.
jit::Source source(const AttentionProblem& problem, const Gpu& gpu, const Config& /*config*/) {
  const Config tokens = token_config(problem, gpu);
  const auto prompts = prompt_kernel(problem, gpu);
  if (!prompts) return kDecodeFamily.source(problem, gpu, tokens);
  jit::Source both = prompts->family->source(prompts->problem, gpu, prompts->config);
  both.text += "\n" + SourceWriter(both.name, "hotforge::attention")
                          .include("templates/attention/decode/layout.cuh")
                          .declare(declaration(problem.compiled(), tokens))
                          .finish("templates/attention/decode/kernel.cuh")
                          .text;
  return both;
}

}  // namespace
}  // namespace hotforge::attention::decode

namespace hotforge::attention {

const AttentionFamily kInvariantFamily{
    .name = "invariant",
    .obstacle = [](const AttentionProblem& problem,
                   const Gpu& gpu) { return kDecodeFamily.obstacle(problem, gpu); },
    .candidates = [](const AttentionProblem&, const Gpu&, const Config&) { return std::vector<Config>(1); },
    .flaw = [](const AttentionProblem&, const Gpu&, const Config&) { return std::string(); },
    .source = decode::source,
    .launcher = [](const AttentionProblem& problem, const Gpu& gpu, const Config&,
                   const driver::Module& module) -> std::unique_ptr<Launcher> {
      return std::make_unique<decode::InvariantLauncher>(problem, gpu, module);
    },
};

}  // namespace hotforge::attention
