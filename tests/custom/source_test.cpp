// Sources, their includes, and what the compiler says about them.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <nlohmann/json.hpp>

#include "ops/custom/includes.h"
#include "ops/custom/spec_json.h"
#include "tests/custom/fixture.h"

namespace hotforge::testing {
namespace {

class Source : public CustomTest {
 protected:
  // Two folders each have a util.h, and one header is reached by two spellings.
  Source() {
    for (const char* name : {"src/sub", "lib"}) std::filesystem::create_directories(folder_ / name);
    write("src/my kernel.cu", "#include \"util.h\"\n  #  include \"sub/b.h\" // b\n#include <lib.h>\n" +
                                  scale_spec().source + "static_assert(kOwn + kLib == 3);");
    write("src/util.h", "// util.h\n#pragma once\nconstexpr int kOwn = 1;\n");
    write("src/sub/b.h", "#include \"../util.h\"\n#if 0\n#include <windows.h>\n#endif\n");
    write("lib/lib.h", "#include \"util.h\"\n");
    write("lib/util.h", "constexpr int kLib = 2;\n");
    spec_.source.clear();
    spec_.file = folder_ / "src/my kernel.cu";
    spec_.include_dirs = {folder_ / "lib"};
  }

  void write(const std::string& name, const std::string& text) const { write_file(folder_ / name, text); }

  Kernel::Spec spec_ = scale_spec();
};

TEST_F(Source, AWorkloadNeedsNoneOfTheFiles) {
  const Kernel kernel(spec_);
  call(kernel, {matrix(), matrix()});
  const std::string text = kernel.workload({scale_case()}).text();
  EXPECT_THAT(text, ::testing::Not(HasSubstr(folder_.path())));
  for (const char* name : {"src", "lib"}) std::filesystem::remove_all(folder_ / name);
  Runtime frozen({.mode = Mode::frozen, .cache = folder_ / "cache.db"});
  Kernel(Workload::parse(text), "scale")({matrix(), matrix()}, nullptr, {.runtime = &frozen});
  EXPECT_EQ(frozen.counters().hits, 1);
  EXPECT_FALSE(list_cache(folder_ / "cache.db").kernels.at(0).stale);
}

TEST_F(Source, OnlyAnEditOfWhatItReachesIsAMiss) {
  const std::string key = key_of(Kernel(spec_));
  write("lib/unused.h", "int unused;");
  spec_.headers["unused_too.h"] = "int unused;";
  spec_.settings["THREADS"].push_back(512);
  write("lib/util.h",
        "\xEF\xBB\xBF"
        "constexpr int kLib = 2;\r\n");
  EXPECT_EQ(key_of(Kernel(spec_)), key);
  write("lib/util.h", "constexpr int kLib = 1 + 1;\n");
  EXPECT_NE(key_of(Kernel(spec_)), key);
}

TEST_F(Source, ALatin1CommentHasTheSameKeyInAWorkload) {
  write("lib/util.h", "constexpr int kLib = 2;  // caf\xE9\n");
  const Kernel kernel(spec_);
  call(kernel, {matrix(), matrix()});
  EXPECT_EQ(list_cache(folder_ / "cache.db").kernels.at(0).key, key_of(kernel));
}

TEST_F(Source, AnErrorHasTheUsersFileAndLine) {
  write("src/sub/b.h", "\r\n\r\nint b = oops;\r\n");
  EXPECT_THAT(compile_error(spec_), HasSubstr("sub/b.h(3): error: identifier \"oops\" is undefined"));
  write("src/my kernel.cu", "\n#include <nowhere.h>\n");
  EXPECT_THAT(compile_error(spec_), AllOf(HasSubstr("my kernel.cu(2)"), HasSubstr("include <nowhere.h>")));
  spec_ = scale_spec();
  spec_.launch.block = {"kThreads"};
  EXPECT_THAT(compile_error(spec_), HasSubstr("block[0] of scale(1): error: identifier \"kThreads\""));
  spec_.launch.block = {"16 * THREADS"};
  EXPECT_THAT(compile_error(spec_), HasSubstr("use 1 to 1024"));
}

TEST_F(Source, TextAloneReadsNoFile) {
  const std::string path = folder_ / "lib/util.h";
  for (const std::string& lines :
       {fmt::format("#include \"{}\"\n", path), fmt::format("#define NAME \"{}\"\n#include NAME\n", path)}) {
    spec_ = scale_spec();
    spec_.source += lines;
    EXPECT_THAT(compile_error(spec_), HasSubstr("#error"));
  }
  Json file = Json::parse(Kernel(scale_spec()).workload({scale_case()}).text());
  file["cases"][0]["kernel"].update({{"file", path}, {"source", nullptr}});
  EXPECT_THAT(refusal([&] { Workload::parse(file.dump()); }), HasSubstr("there is no source"));
}

TEST_F(Source, BadFilesAreRefused) {
  const auto refused = [&] { return refusal([&] { const Kernel kernel(spec_); }); };
  write("lib/util.h", std::string("i\0n\0t\0", 6));
  EXPECT_THAT(refused(), HasSubstr("lib/util.h has a NUL byte"));
  write("lib/util.h", std::string(custom::kMaxSourceBytes, ' '));
  EXPECT_THAT(refused(), HasSubstr("limit of 4 MiB"));
  write("lib/util.h", "#include \"0.h\"");
  for (int i = 0; i < 300; ++i) write(fmt::format("lib/{}.h", i), fmt::format("#include \"{}.h\"", i + 1));
  EXPECT_THAT(refused(), HasSubstr("limit of 256 files"));
  spec_.file = folder_ / "absent.cu";
  EXPECT_THAT(refused(), HasSubstr("absent.cu: cannot be read"));
  spec_.include_dirs = {folder_ / "absent"};
  EXPECT_THAT(refused(), HasSubstr("which is no folder"));
  spec_.headers["a\"\nint b;"] = "";
  EXPECT_THAT(refused(), HasSubstr("headers has the name"));
}

TEST_F(Source, AnIncludeCycleIsACompileError) {
  write("lib/util.h", "#include \"lib.h\"\n");
  EXPECT_THAT(compile_error(spec_), HasSubstr("error"));
  EXPECT_TRUE(fake::record().launches.empty());
}

TEST_F(Source, MayUseFixedWidthIntegersAndTheToolkitsTypes) {
  spec_ = scale_spec();
  spec_.include_dirs = {CUDA_INCLUDE};
  spec_.source =
      "#include <cstdint>\n#include <cuda_bf16.h>\n"
      "__global__ void scale(const __nv_bfloat16* x, uint16_t* out, std::int32_t rows, float factor) {\n"
      "  out[rows] = __bfloat16_as_ushort(__float2bfloat16(factor * __bfloat162float(*x)));\n}\n";
  call(Kernel(spec_), {matrix(), matrix()});
  EXPECT_EQ(fake::record().launches.size(), 1);
  const auto halves = [&] { call(Kernel(spec_), {matrix(1, 8, DType::f16), matrix(1, 8, DType::f16)}); };
  EXPECT_THAT(error_of(ErrorKind::compile, halves), HasSubstr("x is a tensor of fp16"));
}

TEST_F(Source, ParametersMustSuitTheArguments) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"const void*, uint4* __restrict__, unsigned, const float", "no error"},
      {"const T*, T*, int", "the arguments are x, out, rows, factor; give scale those 4 parameters"},
      {"const T*, T*, int, float, int", "give scale those 4 parameters"},
      {"const float*, T*, int, float", "x is a tensor of bf16; make parameter 1 of scale a pointer to"},
      {"const int*, T*, int, float", "x is a tensor of bf16"},
      {"long long, T*, int, float", "x is a tensor of bf16"},
      {"const T*, const T*, int, float", "out is written"},
      {"const T*, T*, long long, float", "rows is a scalar of int32; make parameter 3 of scale of type int"},
      {"const T*, T*, float, int", "factor is a scalar of fp32"},
      {"const T*, T*, int, double", "factor is a scalar of fp32"},
  };
  for (const auto& [parameters, words] : cases) {
    spec_ = scale_spec();
    spec_.source = fmt::format("__global__ void scale({}) {{}}", parameters);
    EXPECT_THAT(compile_error(spec_), HasSubstr(words)) << parameters;
  }
  spec_ = scale_spec();
  spec_.arguments[0].tma = {{8, 8}};
  EXPECT_THAT(compile_error(spec_), HasSubstr("x is a TMA descriptor"));
  EXPECT_EQ(fake::record().launches.size(), 1);
}

TEST_F(Source, TheEntryIsFoundAmongOtherKernels) {
  spec_ = scale_spec();
  spec_.source = R"(
    #define PARAMETERS const T*, T*, int, float
    extern "C" __global__ void scale(PARAMETERS) {}
    namespace a { template <class E, int kSize> __global__ void scale(PARAMETERS) {} }
    namespace { __global__ void hidden(PARAMETERS) {} }
    __device__ void helper(PARAMETERS) {})";
  for (const auto& [entry, symbol] : {std::pair{"::scale", "^scale$"},
                                      {"a::scale<T, (THREADS > 1) + 6>", "^_ZN1a5scaleI.*Li7E"},
                                      {"hidden", "6hidden"}}) {
    spec_.launch.entry = entry;
    call(Kernel(spec_), {matrix(), matrix()});
    EXPECT_THAT(last_launch().name, ::testing::ContainsRegex(symbol));
  }
  spec_.launch.entry = "helper";
  EXPECT_THAT(compile_error(spec_), HasSubstr("0 __global__ functions named helper"));
}

RC_GTEST_PROP(Includes, GatheringAgainChangesNothingAndLinesKeepTheirNumbers, ()) {
  const auto text = [] {
    const auto piece =
        rc::gen::element<std::string>("#", "include", " ", "\n", "\r\n", "\"", "<", ">", "a.h", "b.h", "d/",
                                      "../", "\\", "\xFF", "\n#include \"", "a.h\"", "b.h\"");
    std::string joined = " ";
    for (const std::string& each : *rc::gen::container<std::vector<std::string>>(piece)) joined += each;
    return joined;
  };
  Kernel::Spec spec{
      .name = "k", .source = text(), .headers = {{"a.h", text()}, {"d/a.h", text()}, {"d/b.h", text()}}};
  const auto lines = std::ranges::count(spec.source, '\n');
  custom::gather_includes(spec);
  Kernel::Spec again = custom::parse_spec(custom::write_spec(spec).dump());
  custom::gather_includes(again);
  RC_ASSERT(again.source == spec.source);
  RC_ASSERT(again.headers == spec.headers);
  RC_ASSERT(std::ranges::count(custom::headers_of(spec).front().text, '\n') == lines + 2);
}

}  // namespace
}  // namespace hotforge::testing
