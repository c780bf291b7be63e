#include "base/gpu.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace hotforge {

std::string Gpu::target() const { return fmt::format("sm_{}{}", arch, arch == 90 || arch == 100 ? "a" : ""); }

std::span<const NamedGpu> known_gpus() {
  static const std::array<NamedGpu, 6> gpus{{
      {"a100", {"NVIDIA A100-SXM4-80GB", 80, 108, 166912}},
      {"l40s", {"NVIDIA L40S", 89, 142, 101376}},
      {"h100", {"NVIDIA H100 80GB HBM3", 90, 132, 232448}},
      {"h200", {"NVIDIA H200", 90, 132, 232448}},
      {"b200", {"NVIDIA B200", 100, 148, 232448}},
      {"rtx5090", {"NVIDIA GeForce RTX 5090", 120, 170, 101376}},
  }};
  return gpus;
}

const Gpu& known_gpu(std::string_view name) {
  std::string names;
  for (const NamedGpu& known : known_gpus()) {
    if (known.name == lower_case(name)) return known.gpu;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", known.name);
  }
  refuse("target is \"{}\"; use one of {}", name, names);
}

Gpu emulate(std::string_view name, const Gpu& real) {
  std::vector<std::string_view> names;
  for (const auto& [known, gpu] : known_gpus()) {
    // PTX with an architecture's specific features runs on no other.
    if (gpu.arch >= real.arch || gpu.target().ends_with('a') || gpu.shared_bytes > real.shared_bytes)
      continue;
    names.push_back(known);
    if (known != lower_case(name)) continue;
    // Its own model name keeps its times and verdicts apart from both GPUs'. Blocks that wait for each other
    // need real SMs.
    return {.model = fmt::format("{} emulated on {}", gpu.model, real.model),
            .arch = gpu.arch,
            .sms = std::min(gpu.sms, real.sms),
            .shared_bytes = gpu.shared_bytes,
            .cuda = real.cuda,
            .emulated = true};
  }
  refuse("HOTFORGE_EMULATE is \"{}\", which the {} cannot stand in for; unset it{}{}", name, real.model,
         names.empty() ? "" : ", or use one of ", fmt::join(names, ", "));
}

}  // namespace hotforge
