#include "framework/source_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace hotforge {
namespace {

// `pattern` for each of `count` indices, separated by commas, eight to a line.
std::string repeated(const char* pattern, int count, std::string_view line_break) {
  std::string text;
  for (int i = 0; i < count; ++i) {
    if (i > 0) text += i % 8 == 0 ? fmt::format(",{}", line_break) : ", ";
    text += fmt::format(fmt::runtime(pattern), i);
  }
  return text;
}

std::string wgmma_definition(DType operands, WgmmaShape shape) {
  const bool fp8 = operands == DType::e4m3;
  const int count = shape.width / 2;
  const std::string opcode = fmt::format("wgmma.mma_async.sync.aligned.m64n{0}k{1}.f32.{2}.{2}", shape.width,
                                         fp8 ? 32 : 16, operands == DType::f16 ? "f16" : to_string(operands));
  const std::string sums = repeated("%{}", count, " \"\n        \"");
  // After the accumulator come `accumulate`, the transposition of B, and each step's A and B.
  const auto statement = [&](bool registers) {
    std::string text =
        fmt::format("    asm volatile(\"{{\\n.reg .pred p;\\nsetp.ne.u32 p, %{}, 0;\\n\"\n", count);
    std::string inputs = R"("r"(u32{accumulate}), "n"(int{kTransposeB}))";
    for (int step = 0; step < shape.steps; ++step) {
      const int i = count + 2 + step * (registers ? 5 : 2);
      const std::string a_and_b =
          registers ? fmt::format("{{%{}, %{}, %{}, %{}}}, %{}", i, i + 1, i + 2, i + 3, i + 4)
                    : fmt::format("%{}, %{}", i, i + 1);
      // FP8 products have no transpose operands.
      const std::string transposes = fp8 ? "" : fmt::format("{}, %{}", registers ? "" : ", 0", count + 1);
      text += fmt::format("        \"{} {{\"\n        \"{}}}, \"\n        \"{}, {}, 1, 1{};\\n\"\n", opcode,
                          sums, a_and_b, step == 0 ? "p" : "1", transposes);
      inputs += registers ? fmt::format(",\n          \"r\"(a[{}]), \"r\"(a[{}]), \"r\"(a[{}]), \"r\"(a[{}])",
                                        4 * step, 4 * step + 1, 4 * step + 2, 4 * step + 3)
                          : fmt::format(",\n          \"l\"(a({}))", step);
      inputs += fmt::format(", \"l\"(b({}))", step);
    }
    return fmt::format("{}        \"}}\"\n        : {}\n        : {});\n", text,
                       repeated("\"+f\"(d[{}])", count, "\n          "), inputs);
  };
  return fmt::format(
      "template <>\nstruct WgmmaRun<{0}, {1}> {{\n"
      "  template <bool kTransposeB = false, class A, class B>\n"
      "  HF_INLINE static void from_shared(float (&d)[{2}], A a, B b, bool accumulate) {{\n{3}  }}\n"
      "  template <bool kTransposeB = false, class B>\n"
      "  HF_INLINE static void from_registers(float (&d)[{2}], const u32* a, B b, bool accumulate) {{\n{4}  "
      "}}\n"
      "}};\n",
      shape.width, shape.steps, count, statement(false), statement(true));
}

}  // namespace

std::string_view device_type(DType dtype) {
  static constexpr std::array<std::string_view, 9> kTypes{"Half", "BFloat16", "float", "E4M3", "u8",
                                                          "int",  "u32",      "i64",   "bool"};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

SourceWriter& SourceWriter::kernel(const KernelName& name) {
  kernels_.push_back({name});
  return entry(name.entry, "Kernel");
}

SourceWriter& SourceWriter::constant(std::string_view type, std::string_view name, std::string_view value) {
  kernels_.back().traits += fmt::format("  static constexpr {} {} = {};\n", type, name, value);
  return *this;
}

SourceWriter& SourceWriter::type(std::string_view name, std::string_view definition) {
  kernels_.back().traits += fmt::format("  using {} = {};\n", name, definition);
  return *this;
}

SourceWriter& SourceWriter::entry(std::string_view name, std::string_view kernel) {
  kernels_.back().entries += fmt::format(
      "extern \"C\" __global__ void __launch_bounds__({1}<Traits>::kThreads, {1}<Traits>::kMinBlocks)\n"
      "{0}(const __grid_constant__ Params params) {{ {1}<Traits>::run(params); }}\n",
      name, kernel);
  return *this;
}

SourceWriter& SourceWriter::include(std::string_view header) {
  if (std::ranges::count(includes_, header) == 0) includes_.emplace_back(header);
  return *this;
}

SourceWriter& SourceWriter::wgmma(DType operands, const std::set<WgmmaShape>& shapes) {
  std::string text = "#include \"templates/ptx/wgmma.cuh\"\nnamespace hotforge::ptx {\n";
  for (const WgmmaShape shape : shapes) text += wgmma_definition(operands, shape);
  generate("generated/wgmma.cuh", text + "}\n");
  return *this;
}

SourceWriter& SourceWriter::functor(std::string_view scope, std::string_view type, const Functor& functor) {
  std::string fields;
  std::string values;
  int word = 0;
  for (const Functor::Field& field : functor.fields()) {
    std::string field_type(device_type(field.dtype));
    if (field.tensor) field_type = fmt::format("{}{}*", field.writable ? "" : "const ", field_type);
    const bool narrow = !field.tensor && size_of(field.dtype) == 4;
    fields += fmt::format("  {} {};\n", field_type, field.name);
    values += fmt::format("bit_cast<{}>({}(words[{}])), ", field_type, narrow ? "u32" : "u64", word++);
  }
  // The user's text comes last, under its own name, so that errors in it give the user's line numbers.
  generate(fmt::format("generated/{}.cuh", type),
           fmt::format("namespace {0} {{\nstruct {1} {{\n#line 1 \"fields of {2}\"\n{3}"
                       "  HF_INLINE static {1} from(const u64* words) {{ return {{{4}}}; }}\n"
                       "#line 1 \"{2}\"\n{5}\n\n}};\n}}\n",
                       scope, type, functor.name(), fields, values, functor.source()));
  return *this;
}

jit::Source SourceWriter::finish() const {
  std::string text;
  for (const std::string& header : includes_) text += fmt::format("#include \"{}\"\n", header);
  for (const Kernel& kernel : kernels_) text += fmt::format("#include \"{}\"\n", kernel.name.header);
  for (const auto& [name, traits, entries] : kernels_)
    text += fmt::format("\nnamespace {} {{\nstruct Traits {{\n{}}};\n{}}}\n", name.scope, traits, entries);
  return {kernels_.front().name.entry, text, generated_};
}

void SourceWriter::generate(const std::string& name, std::string text) {
  if (std::ranges::count(includes_, name) == 0) generated_.push_back({name, std::move(text)});
  include(name);
}

}  // namespace hotforge
