// `hotforge selftest` and HOTFORGE_EMULATE, on a scripted GPU.
#include <fmt/format.h>

#include <filesystem>
#include <set>

#include "hotforge/hotforge.h"
#include "runtime/workload/case.h"
#include "tests/cli/program.h"

namespace hotforge::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class Selftest : public ProgramTest {
 protected:
  Selftest() {
    std::filesystem::create_directory(scratch_);
    environment_["FAKE_CUDA_GPUS"] = "h100";
    environment_["TMPDIR"] = scratch_;
  }

  static std::vector<std::string> outcomes(const Json& report) {
    std::vector<std::string> lines;
    for (const Json& check : report["checks"]) {
      lines.push_back(fmt::format("{} {}", Config(check["config"].get<std::string>()).word("family"),
                                  check["ok"] ? "ok" : "failed"));
    }
    return lines;
  }

  std::string scratch_ = folder_ / "scratch";
};

TEST(Samples, SomeGpuRunsEachFamilyOnOne) {
  std::set<std::string> unreached;
  std::set<std::string> reached;
  for (const Operation* operation : operations()) unreached.emplace(operation->name);
  const Workload samples = sample_workload();
  for (const workload::Case& item : samples.data().cases) {
    reached.emplace(item.problem->operation().name);
    for (const std::string_view family : item.problem->families()) {
      const std::string name = fmt::format("{} {}", item.problem->operation().name, family);
      unreached.insert(name);
      for (const NamedGpu& known : known_gpus()) {
        EXPECT_THAT(item.problem->select(known.gpu, {}).candidates, Not(IsEmpty()));
        try {
          (void)item.problem->select(known.gpu, Config(fmt::format("family={}", family)));
          reached.insert(name);
        } catch (const Error&) {
          // Another case or GPU must take it.
        }
      }
    }
  }
  std::erase_if(unreached, [&](const std::string& name) { return reached.contains(name); });
  EXPECT_THAT(unreached, ElementsAre("custom"));
}

TEST_F(Selftest, ChecksEachFamilyThatTakesACaseAndLeavesNothingBehind) {
  const Json report = json("selftest --case latent_attention/dense");
  EXPECT_THAT(outcomes(report), ElementsAre("wgmma ok", "mma ok", "naive ok"));
  EXPECT_EQ(report["gpu"]["architecture"], "sm_90a");
  EXPECT_FALSE(std::filesystem::exists(cache_));
  EXPECT_TRUE(std::filesystem::is_empty(scratch_));
}

TEST_F(Selftest, AWrongAFaultingOrAHangingKernelFailsItsOwnCheckAlone) {
  for (const auto& [behaviour, words] :
       {std::pair{"wrong", "was written"}, {"fault", "ILLEGAL_ADDRESS"}, {"hang", "it hung"}}) {
    const Output output = run("selftest --case append_kv/plain --case merge --hang-after 5s",
                              {{"FAKE_CUDA_KERNELS", fmt::format("append_kv={}", behaviour)}});
    EXPECT_EQ(output.status, 1);
    EXPECT_THAT(output.out, AllOf(HasSubstr("append_kv/plain with family=append"), HasSubstr(words),
                                  HasSubstr("1 of 2 checks passed"), Not(HasSubstr(folder_.path()))));
  }
}

TEST_F(Selftest, SaysWhatIsMissing) {
  EXPECT_THAT(run("selftest", {{"FAKE_CUDA_GPUS", ""}}).err, HasSubstr("needs a GPU"));
  EXPECT_THAT(run("selftest", without_nvrtc()).err, HasSubstr("NVRTC"));
  EXPECT_THAT(run("selftest", {{"TMPDIR", folder_ / "absent"}}).err,
              AllOf(HasSubstr(folder_ / "absent"), HasSubstr("set TMPDIR")));
  EXPECT_THAT(run("selftest --case nothing").err, HasSubstr("nothing"));
}

TEST_F(Selftest, AnEmulatedGpuRunsItsOwnKernelsUnderItsOwnName) {
  const Json report = json("selftest --case latent_attention/dense", {{"HOTFORGE_EMULATE", "L40S"}});
  EXPECT_THAT(outcomes(report), ElementsAre("mma ok", "naive ok"));
  const Json gpu{
      {"model", "NVIDIA L40S emulated on NVIDIA H100 80GB HBM3"}, {"architecture", "sm_89"}, {"sms", 132}};
  EXPECT_EQ(report["gpu"], gpu);
}

TEST_F(Selftest, OnlyAnOlderGpuIsEmulated) {
  for (const char* name : {"h100", "rtx5090", "v100"}) {
    const Output output = run("info", {{"HOTFORGE_EMULATE", name}});
    EXPECT_EQ(output.status, 2);
    EXPECT_THAT(output.err, AllOf(HasSubstr(name), HasSubstr("use one of a100, l40s")));
  }
}

TEST_F(Selftest, EmulationNeedsThePtx) {
  write_workload();
  json("prewarm w.json --target a100 --no-tune");
  json("cache export bare.db --no-ptx");
  const Output output = run("bench w.json --cache '' --shipped bare.db", {{"HOTFORGE_EMULATE", "a100"}});
  EXPECT_THAT(output.err, HasSubstr("exported without it"));
}

}  // namespace
}  // namespace hotforge::testing
