// `hotforge prewarm`.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "output.h"
#include "progress.h"

namespace hotforge::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Status = Search::Status;

std::string how_to_resume(const Request& request) {
  return request.prewarm.retune ? "--retune with --case does the rest" : "the same command resumes";
}

Json report_json(const PrewarmReport& report, const Request& request, double seconds) {
  Json searches = Json::array();
  for (const Search& search : report.searches) {
    searches.push_back({{"id", search.id},
                        {"status", to_string(search.status)},
                        {"config", search.config},
                        {"time_us", search.time_us},
                        {"default_us", search.default_us},
                        {"detail", search.detail},
                        {"provisional", search.provisional},
                        {"trials", trials_json(search.trials)}});
  }
  const Shard& shard = request.prewarm.shard;
  return {{"compiled", report.compiled},
          {"cached", report.cached},
          {"tuned", report.tuned},
          {"buckets", report.buckets},
          {"complete", report.complete},
          {"gpu", report.gpu},
          {"cache", request.runtime.cache},
          {"shard", {{"index", shard.index}, {"count", shard.count}}},
          {"seconds", seconds},
          {"searches", searches}};
}

void print_report(const PrewarmReport& report, const Request& request, double seconds) {
  std::vector<Row> rows{{"case", "status", "us", "gain", "config"}};
  for (const Search& search : report.searches) {
    rows.push_back({search.id, std::string(to_string(search.status)),
                    search.config.empty() ? "-" : fmt::format("{:.2f}", search.time_us),
                    gain_text(search.default_us, search.time_us), search.config});
  }
  const Shard& shard = request.prewarm.shard;
  print_out("{}{}, {}{}: {} compiled, {} already cached, {} tuned, in {:.1f} s\ncache: {}\n",
            rows.size() > 1 ? table(rows) : "", report.gpu, counted(report.buckets, "bucket"),
            shard.count > 1 ? fmt::format(", shard {}/{}", shard.index, shard.count) : "",
            counted(report.compiled, "kernel"), report.cached, counted(report.tuned, "case"), seconds,
            request.runtime.cache);
}

}  // namespace

int run_prewarm(const Request& request) {
  const Workload workload = request.workload();
  const Clock::time_point start = Clock::now();
  PrewarmReport report;
  if (!run_with_progress(
          request.prewarm, "tuning {}/{} cases",
          "interrupted; finished work is kept, and " + how_to_resume(request),
          [&](const PrewarmOptions& options) { report = prewarm(workload, request.deployment, options); })) {
    return kFailure;
  }

  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  request.json ? print_json(report_json(report, request, seconds)) : print_report(report, request, seconds);
  if (!report.complete) warn("the budget ran out before the work did; " + how_to_resume(request));
  int status = 0;
  for (const Search& search : report.searches) {
    if (search.status == Status::failed || search.status == Status::out_of_memory)
      warn("case " + outcome(search));
    if (search.status == Status::failed) status = kFailure;
    // That points to a fault in a kernel or in the GPU, so it must not pass unseen in a long log.
    const auto is_bad = [](const Trial& trial) {
      return trial.status == "wrong" || trial.status == "failed";
    };
    const auto bad = std::count_if(search.trials.begin(), search.trials.end(), is_bad);
    if (search.status == Status::tuned && bad > 0) {
      warn(fmt::format("case {}: {} failed or gave a wrong answer; see `hotforge inspect --emit trials`",
                       search.id, counted(bad, "candidate")));
    }
  }
  if (const Shard& shard = request.prewarm.shard; shard.count > 1) {
    print_to(request.json ? stderr : stdout,
             "this was shard {}/{}: the kernels and cases of {} are left to other processes; --shard 0/1 "
             "does them all\n",
             shard.index, shard.count, counted(shard.count - 1, "more shard"));
  }
  return status;
}

}  // namespace hotforge::cli
