#include <dlfcn.h>
#include <gmock/gmock.h>
#include <link.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "base/parallel.h"
#include "jit/compiler.h"
#include "jit/nvrtc_search.h"
#include "jit/toolkit.h"

namespace hotforge::jit {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const Options kHopper{"sm_90a"};

std::vector<Header> templates() {
  return {{"templates/fill.cuh", R"(#pragma once
#  include "templates/ptx/twice.cuh"
extern "C" __global__ void fill(int* out) {
#ifdef HOTFORGE_WATCHDOG
  out[1] = 7654321;
#endif
  *out = twice(kValue);
})"},
          {"templates/ptx/twice.cuh", "#pragma once\nconstexpr auto twice(auto x) { return 2 * x; }\n"},
          {"templates/unused.cuh", "#error not reached\n"}};
}

Source fill(int value) {
  return {"fill", fmt::format("constexpr int kValue = {};\n#include \"templates/fill.cuh\"\n", value)};
}

Source with_functor(const std::string& body) {
  return {"apply",
          "struct Functor {\n#include \"generated/functor.cuh\"\n};\n"
          "extern \"C\" __global__ void apply(int* out) { *out = Functor().get(); }\n",
          {{"generated/functor.cuh", "#line 1 \"my_mask\"\n" + body}}};
}

std::string error_of(ErrorKind kind, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.kind() == kind ? error.what() : "another kind of error";
  }
  return "no error";
}

std::string compile_error(const Source& source) {
  return error_of(ErrorKind::compile, [&] { (void)Compiler(templates()).compile(source, kHopper); });
}

class Jit : public testing::Test {
 protected:
  Jit() { fs::create_directories(folder); }
  ~Jit() override { fs::remove_all(folder); }

  // NVRTC loads once, so tests of the search run in a program started afresh. That program repeats the test
  // up to this call.
  void in_new_process(const std::function<void()>& checks) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT(
        {
          checks();
          const testing::TestResult& result =
              *testing::UnitTest::GetInstance()->current_test_info()->result();
          for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
          fs::remove_all(folder);
          std::_Exit(HasFailure() ? 1 : 0);
        },
        testing::ExitedWithCode(0), "");
  }

  void write(const fs::path& name, const std::string& text) const {
    fs::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << text;
  }

  const fs::path folder = fs::temp_directory_path() / fmt::format("hotforge-jit-{}", getpid());
  const Compiler compiler{templates()};
};

// Where the loaded library of that name came from; empty if there is none.
fs::path loaded_from(const std::string& name) {
  link_map* object = nullptr;
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD);
  return library != nullptr && dlinfo(library, RTLD_DI_LINKMAP, &object) == 0 ? object->l_name : "";
}

TEST_F(Jit, CompilesToCubinAndPtx) {
  const Compiled compiled = compiler.compile(fill(61728), kHopper);
  EXPECT_TRUE(compiled.cubin.starts_with("\177ELF"));
  EXPECT_THAT(compiled.ptx,
              AllOf(HasSubstr(".target sm_90a"), HasSubstr("123456"), Not(HasSubstr("7654321"))));
  EXPECT_EQ(compiled.ptx.find('\0'), std::string::npos);
  EXPECT_EQ(compiled.compiler, nvrtc_info().version);
  EXPECT_GT(compiled.report.kernel("fill").registers, 0);
  EXPECT_EQ(compiled.report.flaw(), "");
  EXPECT_THROW((void)compiled.report.kernel("other"), Error);
  EXPECT_THAT(compiler.compile(fill(1), {"sm_80", true}).ptx, HasSubstr("7654321"));
}

TEST_F(Jit, ReportsEachEntryPoint) {
  const Report report = compiler
                            .compile({"three", R"(
extern "C" __global__ void shared(float* p, int i) {
  __shared__ float s[32];
  s[threadIdx.x] = *p;
  __syncthreads();
  *p = s[i];
}
extern "C" __global__ __launch_bounds__(1024, 2) void spiller(volatile float* p) {
  float a[48];
  for (int j = 0; j < 48; ++j) a[j] = p[j];
  for (int j = 0; j < 48; ++j) p[j] = a[47 - j];
}
__noinline__ float call(float* p, float x) { return p[int(x)]; }
extern "C" __global__ void serial(float* p, unsigned long long d) {
  float a = p[0], b = p[1], c = p[2], e = p[3];
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(e) : "l"(d));
    a = call(p, a);
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  *p = a + b + c + e;
})"},
                                     kHopper)
                            .report;
  ASSERT_EQ(report.kernels.size(), 3);
  EXPECT_EQ(report.kernel("shared").static_shared_bytes, 128);
  EXPECT_FALSE(report.kernel("shared").spills());
  EXPECT_EQ(report.kernel("shared").serialised, "");
  const Resources& spiller = report.kernel("spiller");
  EXPECT_EQ(spiller.registers, 32);
  EXPECT_GT(std::min({spiller.spill_store_bytes, spiller.spill_load_bytes, spiller.stack_bytes}), 0);
  EXPECT_THAT(Report{{spiller}}.flaw(), HasSubstr("spiller spills"));
  EXPECT_THAT(Report{{report.kernel("serial")}}.flaw(), AllOf(HasSubstr("(C75"), HasSubstr("serialized")));
}

TEST_F(Jit, ANoteThatNamesNoKernelStillCounts) {
  const Source source{"k",
                      R"(extern "C" __global__ void k() { asm("setmaxnreg.inc.sync.aligned.u32 240;"); })"};
  EXPECT_THAT(compiler.compile(source, kHopper).report.flaw(), HasSubstr("'setmaxnreg' ignored"));
}

RC_GTEST_PROP(Report, ReadsAnyPrefixOfALog, ()) {
  const int registers = *rc::gen::inRange(1, 256);
  const std::string log = fmt::format(
      "  int x; // (C7512) 999 registers\nptxas info    : Compiling entry function 'k' for 'sm_90a'\n"
      "ptxas info    : Used {} registers, used 1 barriers",
      registers);
  const std::size_t length = *rc::gen::inRange<std::size_t>(0, log.size() + 1);
  const Report report = read_report(std::string_view(log).substr(0, length));
  RC_ASSERT(report.flaw().empty());
  const bool has_figure = length >= log.find(", used");
  RC_ASSERT((report.kernels.empty() ? 0 : report.kernels[0].registers) == (has_figure ? registers : 0));
}

TEST_F(Jit, AnErrorPointsAtTheFunctorsOwnLine) {
  EXPECT_THAT(compile_error(with_functor("int get() {\n  return oops;\n}\n")),
              AllOf(HasSubstr("my_mask(2): error"), HasSubstr("return oops;"), Not(HasSubstr("unmatched"))));
  EXPECT_THAT(compile_error(with_functor("int get() {\n  return 1;\n")),
              HasSubstr("my_mask has 1 unmatched \"{\""));
}

TEST_F(Jit, AnErrorShowsTheTemplatesLineOrTheAssemblersLog) {
  EXPECT_THAT(compile_error({"fill", "#include \"templates/fill.cuh\""}),
              AllOf(HasSubstr("templates/fill.cuh(7)"), HasSubstr("twice(kValue)")));
  EXPECT_THAT(compile_error({"k", R"(extern "C" __global__ void k() { asm("nonsense;"); })"}),
              HasSubstr("nonsense"));
}

TEST_F(Jit, RefusesTargetsThatGiveNoCubin) {
  EXPECT_THAT(error_of(ErrorKind::invalid_argument, [&] { (void)compiler.key(fill(1), {"compute_90"}); }),
              HasSubstr("compute_90"));
  EXPECT_THAT(error_of(ErrorKind::unavailable, [&] { (void)compiler.compile(fill(1), {"sm_999"}); }),
              AllOf(HasSubstr("sm_999"), HasSubstr(nvrtc_info().version)));
}

TEST_F(Jit, CompilesOnManyThreadsAndKeepsErrorsApart) {
  const auto compile = [&](std::size_t i) {
    if (i == 1) {
      EXPECT_THROW((void)compiler.compile({"bad", "nonsense"}, kHopper), Error);
    } else {
      EXPECT_THAT(compiler.compile(fill(50001 + static_cast<int>(i)), kHopper).ptx,
                  HasSubstr(std::to_string(100002 + 2 * i)));
    }
  };
  parallel_for(4, compile, 3);
}

TEST_F(Jit, TheKeyFollowsSourceOptionsTargetAndFunctor) {
  const std::set<std::string> keys{
      compiler.key(fill(1), kHopper),           compiler.key(fill(2), kHopper),
      compiler.key(fill(1), {"sm_80"}),         compiler.key(fill(1), {"sm_90a", true}),
      compiler.key(with_functor("a"), kHopper), compiler.key(with_functor("b"), kHopper)};
  EXPECT_EQ(keys.size(), 6);
  Source unreached = fill(1);
  unreached.generated.push_back({"generated/spare.cuh", "int x;"});
  EXPECT_EQ(compiler.key(unreached, kHopper), compiler.key(fill(1), kHopper));
}

RC_GTEST_PROP(Key, ChangesExactlyWhenAReachedHeaderDoes, ()) {
  constexpr int kCount = 6;
  std::vector<Header> headers(kCount);
  std::vector<std::vector<int>> includes(kCount);
  for (int i = 0; i < kCount; ++i) {
    headers[i].name = fmt::format("h{}", i);
    includes[i] = *rc::gen::container<std::vector<int>>(*rc::gen::inRange(0, 3),
                                                        rc::gen::resize(100, rc::gen::inRange(0, kCount)));
    for (const int j : includes[i]) headers[i].text += fmt::format("#include \"h{}\"\r\n", j);
  }
  std::set<int> reached{0};
  for (int round = 0; round < kCount; ++round) {
    for (const int i : std::set(reached)) reached.insert(includes[i].begin(), includes[i].end());
  }
  const Source source{"k", "#include\"h0\""};
  const Compiler before(headers);
  const int edited = *rc::gen::resize(100, rc::gen::inRange(0, kCount));
  headers[edited].text += " ";
  std::reverse(headers.begin(), headers.end());
  const Compiler after(headers);
  RC_ASSERT((before.key(source, kHopper) != after.key(source, kHopper)) == reached.contains(edited));
  RC_ASSERT(before.digest() != after.digest());
}

TEST_F(Jit, TemplatesOnDiskHaveTheSameKeyWhereverTheyAre) {
  for (const Header& header : templates()) write(header.name, header.text);
  write("templates/host.cpp", "int main() {}");
  fs::create_symlink("nowhere", folder / "templates/.#fill.cuh");
  fs::rename(folder / "templates", folder / "moved");
  for (const char* name : {"moved", "moved/"}) {
    const Compiler from_disk = Compiler::from_folder(folder / name);
    EXPECT_EQ(from_disk.key(fill(1), kHopper), compiler.key(fill(1), kHopper));
    EXPECT_EQ(from_disk.digest(), compiler.digest());
  }
  EXPECT_THAT(error_of(ErrorKind::invalid_argument, [&] { Compiler::from_folder(folder / "templates"); }),
              AllOf(HasSubstr("No such file"), HasSubstr("HOTFORGE_TEMPLATES")));
}

TEST_F(Jit, ReadsNoHeaderFromTheWorkingDirectory) {
  in_new_process([&] {
    write("local.cuh", "");
    fs::current_path(folder);
    EXPECT_THAT(compile_error({"k", "#include \"local.cuh\"\n"}), HasSubstr("could not open"));
  });
}

TEST_F(Jit, KeysNeedNoNvrtcAndCompilesNeedNoToolkit) {
  in_new_process([&] {
    clearenv();
    EXPECT_EQ(compiler.key(fill(1), kHopper).size(), 32);
    EXPECT_EQ(loaded_from("libnvrtc.so.13").native() + loaded_from("libnvrtc.so.12").native(), "");
    EXPECT_FALSE(compiler.compile(fill(1), kHopper).cubin.empty());
  });
}

TEST_F(Jit, WithoutNvrtcACompileSaysWhatToInstall) {
  in_new_process([&] {
    for (const fs::path& place : {folder, folder / "absent", loaded_from("libm.so.6")}) {
      setenv("HOTFORGE_NVRTC", place.c_str(), 1);
      EXPECT_THAT(error_of(ErrorKind::unavailable, [&] { (void)compiler.compile(fill(1), kHopper); }),
                  AllOf(HasSubstr(place.native()), HasSubstr("pip install nvidia-cuda-nvrtc")));
    }
  });
}

TEST_F(Jit, RefusesATildeInNvrtcsPath) {
  in_new_process([&] {
    setenv("HOTFORGE_NVRTC", "~/lib", 1);
    EXPECT_THAT(error_of(ErrorKind::invalid_argument, [] { nvrtc_info(); }),
                HasSubstr("HOTFORGE_NVRTC is \"~/lib"));
  });
}

// A new process learns the place from its parent, so that it does not load NVRTC to ask.
fs::path real_nvrtc() {
  if (std::getenv("REAL_NVRTC") == nullptr) setenv("REAL_NVRTC", nvrtc_info().path.c_str(), 1);
  return std::getenv("REAL_NVRTC");
}

TEST_F(Jit, FindsTheBuiltinsBesideNvrtc) {
  const fs::path real = real_nvrtc().parent_path();
  in_new_process([&] {
    for (const fs::path& file : fs::directory_iterator(real)) {
      if (file.filename().native().starts_with("libnvrtc"))
        fs::create_symlink(file, folder / file.filename());
    }
    setenv("HOTFORGE_NVRTC", folder.c_str(), 1);
    const std::string version = compiler.compile(fill(1), kHopper).compiler;
    EXPECT_EQ(fs::path(nvrtc_info().path).parent_path(), folder);
    EXPECT_EQ(loaded_from("libnvrtc-builtins.so." + version).parent_path(), folder);
  });
}

std::uint64_t libraries_ever_loaded() {
  std::uint64_t count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* to) {
        *static_cast<std::uint64_t*>(to) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

TEST_F(Jit, AnNvrtcThatDoesNotSuitIsLoadedAgainOnlyIfItChanges) {
  const fs::path real = real_nvrtc();
  in_new_process([&] {
    const fs::path file = folder / "libnvrtc.so";
    fs::create_symlink(real, file);
    setenv("HOTFORGE_NVRTC", file.c_str(), 1);
    const auto search = [] { return error_of(ErrorKind::unavailable, [] { nvrtc_info(0, "sm_999"); }); };
    const std::string first = search();
    EXPECT_THAT(first, HasSubstr("does not know sm_999"));
    const std::uint64_t loaded = libraries_ever_loaded();
    EXPECT_EQ(search(), first);
    EXPECT_EQ(libraries_ever_loaded(), loaded);

    fs::remove(file);
    fs::create_symlink(loaded_from("libm.so.6"), file);
    EXPECT_THAT(search(), HasSubstr("is not NVRTC"));
  });
}

TEST_F(Jit, SearchesTheActiveEnvironmentsInOrder) {
  in_new_process([&] {
    const fs::path wheel = "lib/python3.12/site-packages/nvidia/cu13/lib";
    for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME"}) {
      fs::create_directories(folder / variable / wheel);
      setenv(variable, (folder / variable).c_str(), 1);
    }
    hint_nvrtc_folder(folder / "hint");
    std::vector<fs::path> folders = nvrtc_folders();
    EXPECT_EQ(folders.front(), fs::canonical("/proc/self/exe").parent_path());
    folders.erase(folders.begin(), std::find(folders.begin(), folders.end(), folder / "hint"));
    EXPECT_EQ(folders, (std::vector<fs::path>{folder / "hint", folder / "VIRTUAL_ENV" / wheel,
                                              folder / "CONDA_PREFIX" / wheel, folder / "CONDA_PREFIX/lib",
                                              folder / "CUDA_HOME/lib64", "/usr/local/cuda/lib64"}));
  });
}

TEST_F(Jit, PrefersTheRunningPythonsNvrtcToTheBuilds) {
  const fs::path real = real_nvrtc().parent_path();
  in_new_process([&] {
    const fs::path wheel = folder / "nvidia/cu13/lib";
    fs::create_directories(wheel.parent_path());
    fs::create_directory_symlink(real, wheel);
    unsetenv("HOTFORGE_NVRTC");
    setenv("HOTFORGE_SITE_PACKAGES", folder.c_str(), 1);
    EXPECT_EQ(fs::path(nvrtc_info().path).parent_path(), wheel);
  });
}

TEST_F(Jit, Disassembles) {
  const std::string cubin = compiler.compile(fill(0x1234), kHopper).cubin;
  std::string sass;
  const std::string error = error_of(ErrorKind::unavailable, [&] { sass = disassemble(cubin); });
  if (error.find("needs nvdisasm") != std::string::npos) GTEST_SKIP() << error;
  EXPECT_THAT(sass, AllOf(HasSubstr("fill"), HasSubstr("STG"))) << error;
  EXPECT_THAT(error_of(ErrorKind::unavailable, [] { disassemble("not a cubin"); }), HasSubstr("cannot read"));
}

TEST_F(Jit, WithoutNvdisasmSaysWhatToInstall) {
  in_new_process([&] {
    for (const char* variable : {"PATH", "CUDA_HOME"}) setenv(variable, folder.c_str(), 1);
    EXPECT_THAT(error_of(ErrorKind::unavailable, [] { disassemble("x"); }), HasSubstr("cuda-nvdisasm"));
  });
}

}  // namespace
}  // namespace hotforge::jit
