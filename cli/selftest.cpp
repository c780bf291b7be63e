// `hotforge selftest`. Its report is made to be sent on, so it names no path, host or user.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "output.h"
#include "progress.h"

namespace hotforge::cli {
namespace {

Json report_json(const SelftestReport& report) {
  Json checks = Json::array();
  for (const Check& check : report.checks) {
    checks.push_back({{"id", check.id},
                      {"config", check.config},
                      {"ok", check.ok},
                      {"detail", check.detail},
                      {"time_us", check.time_us}});
  }
  return {{"ok", std::ranges::all_of(report.checks, &Check::ok)},
          {"version", HOTFORGE_VERSION},
          {"driver", report.driver},
          {"nvrtc", report.nvrtc},
          {"gpu",
           {{"model", report.gpu.model}, {"architecture", report.gpu.architecture}, {"sms", report.gpu.sms}}},
          {"checks", checks}};
}

void print_report(const SelftestReport& report) {
  print_out("hotforge {} on the {} ({}, {} SMs), driver for CUDA {}, NVRTC {}\n\n", HOTFORGE_VERSION,
            report.gpu.model, report.gpu.architecture, report.gpu.sms, report.driver, report.nvrtc);
  std::vector<Row> rows{{"case", "family", "check", "us"}};
  std::string failures;
  for (const Check& check : report.checks) {
    rows.push_back({check.id, std::string(Config(check.config).word("family")), check.ok ? "ok" : "FAILED",
                    check.ok ? fmt::format("{:.1f}", check.time_us) : "-"});
    if (!check.ok) failures += fmt::format("{} with {}:\n  {}\n\n", check.id, check.config, check.detail);
  }
  print_out("{}\n{}{} of {} passed\n", table(rows), failures,
            std::ranges::count_if(report.checks, &Check::ok), counted(std::ssize(report.checks), "check"));
}

}  // namespace

int run_selftest(const Request& request) {
  const Workload samples = sample_workload().only(request.cases);
  SelftestReport report;
  if (!run_with_progress(
          request.prewarm, "checking {}/{} kernels", "interrupted",
          [&](const PrewarmOptions& options) { report = selftest(samples, request.deployment, options); })) {
    return kFailure;
  }
  request.json ? print_json(report_json(report)) : print_report(report);
  return std::ranges::all_of(report.checks, &Check::ok) ? 0 : kFailure;
}

}  // namespace hotforge::cli
