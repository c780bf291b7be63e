#include "ops/custom/source.h"

#include <fmt/format.h>

#include "base/gpu.h"
#include "base/text.h"
#include "framework/source_writer.h"

namespace hotforge::custom {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBox = 256;
constexpr int kMaxSwizzle = 128;

std::string type_name(DType dtype) {
  const bool built_in = dtype == DType::f32 || dtype == DType::i32 || dtype == DType::boolean;
  return fmt::format("{}{}", built_in ? "" : "hotforge::", device_type(dtype));
}

std::string specialisation(const Binding& binding, const Config& config) {
  const Definition& d = *binding.definition;
  std::string text;
  for (std::size_t i = 0; i < d.types.size(); ++i)
    text += fmt::format("using {} = {};\n", d.types[i], type_name(binding.types[i]));
  for (const int index : d.constants) {
    const Number& number = d.numbers[index];
    const std::int64_t bits = binding.numbers[index];
    text += fmt::format("constexpr {} {} = {};\n", type_name(number.dtype), number.name,
                        is_float(number.dtype) ? fmt::format("{:a}", std::get<double>(value_of(number, bits)))
                                               : std::to_string(bits));
  }
  for (const auto& [name, values] : d.spec.settings)
    text += fmt::format("constexpr int {} = {};\n", name, config.number(lower_case(name)));
  return text;
}

std::string parameter_checks(const Binding& binding, Role role) {
  const Definition& d = *binding.definition;
  const std::string& entry = d.launch(role).entry;
  std::string checks;
  std::vector<std::string_view> names;
  for (const Parameter& p : d.parameters) {
    if (!p.in_kernel) continue;
    const std::string parameter = fmt::format("Parameters::At<{}>", names.size());
    names.push_back(p.name);
    const auto require = [&](const std::string& condition, std::string_view is, std::string_view fix) {
      checks += fmt::format("static_assert({}, \"{} is {}; make parameter {} of {} {}\");\n", condition,
                            p.name, is, names.size(), entry, fix);
    };
    const std::string_view dtype = to_string(binding.dtype_of(p));
    const std::string type = type_name(binding.dtype_of(p));
    if (takes_descriptor(role, p)) {
      require(fmt::format("takes_descriptor<{}>()", parameter), "a TMA descriptor",
              "a const __grid_constant__ hotforge::TensorMap");
    } else if (is_tensor(p.kind)) {
      require(fmt::format("takes_tensor<{}, {}>()", parameter, type), fmt::format("a tensor of {}", dtype),
              "a pointer to " + type);
      if (role != Role::setup && (p.kind == Kind::output || p.kind == Kind::inout))
        require(fmt::format("!Pointer<{}>::kIsConst", parameter), "written", "a pointer without const");
    } else {
      require(fmt::format("takes_scalar<{}, {}>()", parameter, type), fmt::format("a scalar of {}", dtype),
              "of type " + type);
    }
  }
  // Naming a template in a function instantiates it, with no relocation for the driver to resolve.
  return fmt::format(
      "#line 1 \"arguments of {0}\"\nusing hotforge_entry = "
      "decltype(hotforge::custom::kernel_pointer(&{1}));\n"
      "inline void hotforge_instantiate() {{ (void)static_cast<hotforge_entry>(&{1}); }}\n"
      "namespace hotforge::custom::checks {{\nusing Parameters = custom::Parameters<hotforge_entry>;\n"
      "static_assert(Parameters::kCount == {2}, \"the arguments are {3}; give {1} those {2} "
      "parameters\");\n{4}}}\n",
      d.spec.name, entry, names.size(), fmt::join(names, ", "), checks);
}

std::string launch_terms(const Definition& d, Role role) {
  std::string text;
  std::string values = "1";
  for (const auto& [label, term, least, most] : terms_of(d, role)) {
    values += fmt::format(", ({})", term);
    if (term == std::to_string(least)) continue;
    text += fmt::format(
        "#line 1 \"{0} of {1}\"\nstatic_assert(({2}) >= {3} && ({2}) <= {4}, \"use {3} to {4}\");\n", label,
        d.spec.name, term, least, most);
  }
  return fmt::format("{}#line 1 \"launch of {}\"\nextern \"C\" {{\n__device__ long long {}[] = {{{}}};\n}}\n",
                     text, d.spec.name, kTermsSymbol, values);
}

}  // namespace

std::vector<LaunchTerm> terms_of(const Definition& definition, Role role) {
  const Kernel::Launch& launch = definition.launch(role);
  std::vector<LaunchTerm> terms;
  for (std::size_t i = 0; i < 3; ++i) {
    const Kernel::Blocks blocks = i < launch.grid.size() ? launch.grid[i] : Kernel::Blocks();
    terms.push_back(
        {fmt::format("block[{}]", i), i < launch.block.size() ? launch.block[i].text : "1", 1, kMaxThreads});
    terms.push_back({fmt::format("cluster[{}]", i), i < launch.cluster.size() ? launch.cluster[i].text : "1",
                     1, kMaxClusterBlocks});
    terms.push_back({fmt::format("grid[{}].per", i), blocks.per.text});
    terms.push_back({fmt::format("grid[{}].times", i), blocks.times.text});
  }
  terms.push_back({"shared_bytes", launch.shared_bytes.text, 0});
  for (const Parameter& p : definition.parameters) {
    if (!takes_descriptor(role, p)) continue;
    const auto add = [&](std::string_view name, const Kernel::Term& term, int least, int most) {
      terms.push_back({fmt::format("{}.{}", p.name, name), term.text, least, most});
    };
    if (p.tma) {
      for (const Kernel::Term& size : p.tma->box) add("box", size, 1, kMaxBox);
      add("swizzle", p.tma->swizzle, 0, kMaxSwizzle);
    } else {
      add("bm", p.q_tma->bm, 1, kMaxBox);
      add("group", p.q_tma->group, 1, kMaxBox);
      add("swizzle", p.q_tma->swizzle, 0, kMaxSwizzle);
      add("decoding", p.q_tma->decoding, 0, 1);
      add("fuse_gqa", p.q_tma->fuse_gqa, 0, 1);
      add("num_qk_stages", p.q_tma->num_qk_stages, 1, kMaxBox);
    }
  }
  return terms;
}

jit::Source source_of(const Binding& binding, const Config& config, Role role) {
  const Definition& d = *binding.definition;
  // The digest makes a new binary of one that was found wrong under other fills, tolerances or grids.
  return {d.spec.name,
          fmt::format("// Checked as {:016x}.\n#include \"templates/custom/parameters.cuh\"\n\n{}\n#include "
                      "\"{}\"\n\n{}{}",
                      d.check_digest, specialisation(binding, config), d.headers.front().name,
                      parameter_checks(binding, role), launch_terms(d, role)),
          d.headers};
}

}  // namespace hotforge::custom
