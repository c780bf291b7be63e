// The commands on users' own kernels.
#include <fmt/core.h>

#include "tests/cli/program.h"
#include "tests/custom/fixture.h"

namespace hotforge::testing {
namespace {

class Custom : public ProgramTest {
 protected:
  Custom() { environment_["FAKE_CUDA_GPUS"] = "h100"; }

  void write(const Kernel::Spec& spec) const {
    write_file(folder_ / "w.json", Kernel(spec).workload({scale_case()}).text());
  }

  /// For FAKE_CUDA_KERNELS.
  std::string script(const Kernel::Spec& spec, int threads, std::string_view what) {
    Kernel{spec}({matrix(), matrix()}, nullptr, {Config().set("threads", threads), &runtime_});
    return fmt::format("{}={} ", fake::record().launches.back().cubin, what);
  }

  Runtime runtime_{{.cache = cache_}};
};

TEST_F(Custom, TheExamplesCompileForEachTargetWithNoSpill) {
  for (const char* target : {"a100", "h100", "b200"}) {
    const std::string input =
        fmt::format(" '{}/examples/custom_kernel/workload.json' --target {}", SOURCE_FOLDER, target);
    const Environment no_gpu{{"FAKE_CUDA_GPUS", ""}};
    EXPECT_EQ(json("prewarm" + input, no_gpu)["compiled"], 2);
    EXPECT_EQ(run("cache covers" + input, no_gpu).status, 0);
    const Json cases = json("inspect --emit resources" + input, no_gpu).at("cases");
    ASSERT_EQ(cases.size(), 2);
    for (const Json& item : cases) EXPECT_EQ(item.at("resources").at(0).at("stack_bytes"), 0) << item;
  }
}

TEST_F(Custom, ARecordedKernelIsTunedPastBadConfigsAndShipped) {
  Kernel::Spec spec = scale_spec();
  spec.settings["THREADS"] = {128, 32, 64, 96, 256, 512};
  spec.source += "static_assert(THREADS < 512, \"<b>&\");";
  Runtime recording({.cache = cache_, .record = folder_ / "w.json"});
  Kernel{spec}({matrix(), matrix()}, nullptr, {.runtime = &recording});
  const std::string kernels = script(spec, 32, "wrong") + script(spec, 64, "fault") +
                              script(spec, 96, "hang") + script(spec, 256, "40");
  const Json search = json("prewarm w.json", {{"FAKE_CUDA_KERNELS", kernels}}).at("searches").at(0);
  EXPECT_EQ(search["config"], "family=scale threads=256");
  std::map<int, std::string> statuses;
  for (const Json& trial : search["trials"])
    statuses[Config(trial["config"].get<std::string>()).number("threads")] = trial["status"];
  EXPECT_EQ(
      statuses,
      (std::map<int, std::string>{
          {32, "wrong"}, {64, "failed"}, {96, "failed"}, {128, "timed"}, {256, "timed"}, {512, "rejected"}}));

  EXPECT_THAT(run("inspect w.json --emit trials --svg").out,
              AllOf(::testing::StartsWith("<svg"), HasSubstr("40.00 us, winner"),
                    HasSubstr("100.00 us, 150.0% slower"), HasSubstr("wrong: memory just before out"),
                    HasSubstr("ILLEGAL_ADDRESS"), HasSubstr("it hung"), HasSubstr("&lt;b&gt;&amp;"),
                    Not(HasSubstr("<b>"))));
  EXPECT_THAT(run("inspect w.json --svg").err, HasSubstr("--emit trials"));

  EXPECT_EQ(json("cache export shipped.db --for w.json")["kernels"], 1);
  Environment server = without_nvrtc();
  server.insert({{"HOTFORGE_CACHE", folder_ / "none.db"}, {"HOTFORGE_SHIPPED", "shipped.db"}});
  EXPECT_EQ(run("cache covers w.json", server).status, 0);
  Runtime frozen({.mode = Mode::frozen, .shipped = {folder_ / "shipped.db"}});
  Kernel{spec}({matrix(999), matrix(999)}, nullptr, {.runtime = &frozen});
  EXPECT_EQ(fake::record().launches.back().grid.threads, 256);

  spec.source += "\n";
  EXPECT_THAT(error_of(ErrorKind::not_cached,
                       [&] {
                         Kernel{spec}({matrix(), matrix()}, nullptr, {.runtime = &frozen});
                       }),
              HasSubstr("custom scale"));
}

TEST_F(Custom, ShardsShareTheCasesAndAnEditMissesItsKernelAlone) {
  Json file = Json::parse(Kernel(scale_spec()).workload({scale_case(), scale_case()}).text());
  Json& other = file["cases"][1]["kernel"];
  other["source"] = "#include \"a.h\"\n" + other["source"].get<std::string>();
  other["headers"]["a.h"] = "";
  write_file(folder_ / "w.json", file.dump());
  for (const int shard : {0, 1}) {
    const Json searches = json(fmt::format("prewarm w.json --shard {}/2", shard))["searches"];
    ASSERT_EQ(searches.size(), 1);
    EXPECT_EQ(searches[0]["id"], fmt::format("scale/{}", shard + 1));
  }
  EXPECT_EQ(run("cache covers w.json").status, 0);
  other["headers"]["a.h"] = "// edited";
  write_file(folder_ / "w.json", file.dump());
  EXPECT_EQ(run("cache covers w.json --case scale/1").status, 0);
  EXPECT_EQ(run("cache covers w.json --case scale/2").status, 1);
}

TEST_F(Custom, ASearchWithNoTimeKeepsTheDefault) {
  Kernel::Spec spec = scale_spec();
  spec.budget_seconds = 1e-6;
  write(spec);
  const Json search = json("prewarm w.json").at("searches").at(0);
  EXPECT_EQ(search["status"], "tuned");
  ASSERT_EQ(search["trials"].size(), 1);
  EXPECT_EQ(search["config"], "family=scale threads=128");
}

}  // namespace
}  // namespace hotforge::testing
