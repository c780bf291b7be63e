// `hotforge info`, `workload`, `bench` and `inspect`.
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "output.h"
#include "trials_svg.h"

namespace hotforge::cli {
namespace {

constexpr std::array kModes{"compile", "tune", "frozen"};
constexpr std::array kEmits{"source", "ptx", "sass", "resources", "trials"};

// Appends a row for people, and returns the same for programs.
Json describe_cache(const std::string& role, const std::string& file, std::vector<Row>& rows) {
  Json object{{"file", file}};
  std::string state = "not made yet";
  if (file.empty()) {
    state = "none; kernels are kept in memory";
  } else if (std::error_code ignored; role == "shipped" || std::filesystem::exists(file, ignored)) {
    try {
      const CacheListing listing = list_cache(file);
      object.update({{"bytes", listing.bytes},
                     {"kernels", listing.kernels.size()},
                     {"tunings", listing.tunings.size()}});
      state = fmt::format("{}, {}, {}", counted(std::ssize(listing.kernels), "kernel"),
                          counted(std::ssize(listing.tunings), "tuning"), size_text(listing.bytes));
    } catch (const Error& error) {
      object["fault"] = state = error.what();
    }
  }
  rows.push_back({role, file.empty() ? state : fmt::format("{} ({})", file, state)});
  return object;
}

Json inspection_json(const Inspection& item, Emit emit) {
  Json object{
      {"id", item.id}, {"config", item.config}, {"origin", to_string(item.origin)}, {"key", item.key}};
  Json& value = object[kEmits.at(static_cast<std::size_t>(emit))] = item.text;
  if (emit == Emit::trials) value = trials_json(item.trials);
  if (emit == Emit::resources) value = Json::array();
  for (const KernelResources& kernel : item.resources) {
    value.push_back({{"name", kernel.name},
                     {"registers", kernel.registers},
                     {"spill_bytes", kernel.spill_bytes},
                     {"stack_bytes", kernel.stack_bytes},
                     {"static_shared_bytes", kernel.static_shared_bytes},
                     {"serialised", kernel.serialised}});
  }
  return object;
}

std::string resources_table(const std::vector<KernelResources>& kernels) {
  std::vector<Row> rows{
      {"kernel", "registers", "spill bytes", "stack bytes", "static shared bytes", "serialised wgmma"}};
  for (const KernelResources& kernel : kernels) {
    rows.push_back({kernel.name, std::to_string(kernel.registers), std::to_string(kernel.spill_bytes),
                    std::to_string(kernel.stack_bytes), std::to_string(kernel.static_shared_bytes),
                    kernel.serialised.empty() ? "no" : "yes"});
  }
  return table(rows, "  ");
}

Json measurement_json(const Measurement& item) {
  return {{"id", item.id},           {"config", item.config}, {"origin", to_string(item.origin)},
          {"ok", item.ok},           {"detail", item.detail}, {"error", item.error},
          {"time_us", item.time_us}, {"min_us", item.min_us}, {"max_us", item.max_us},
          {"flops", item.flops},     {"bytes", item.bytes}};
}

}  // namespace

Workload Request::workload() const {
  const Workload whole = Workload::read(input.value_or(""), model);
  for (const std::string& gap : whole.uncovered()) warn(gap);
  return whole.only(cases);
}

int show_info(const Request& request) {
  const SystemInfo info = system_info();
  const char* mode = kModes.at(static_cast<std::size_t>(request.runtime.mode));
  Json object{{"version", HOTFORGE_VERSION},
              {"driver", info.driver},
              {"nvrtc", info.nvrtc},
              {"nvrtc_path", info.nvrtc_path},
              {"gpus", Json::array()},
              {"mode", mode},
              {"cache", nullptr},
              {"shipped", Json::array()},
              {"missing", info.missing}};
  std::vector<Row> rows{
      {"hotforge", HOTFORGE_VERSION},
      {"driver", info.driver.empty() ? "none" : "CUDA " + info.driver},
      {"NVRTC", info.nvrtc.empty() ? "none" : fmt::format("{} ({})", info.nvrtc, info.nvrtc_path)}};
  if (info.gpus.empty()) rows.push_back({"GPU", "none; --target compiles for one that is not here"});
  for (const SystemInfo::Device& gpu : info.gpus) {
    rows.push_back({fmt::format("GPU {}", object["gpus"].size()),
                    fmt::format("{}, {}, {} SMs", gpu.model, gpu.architecture, gpu.sms)});
    object["gpus"].push_back({{"model", gpu.model}, {"architecture", gpu.architecture}, {"sms", gpu.sms}});
  }
  rows.push_back({"mode", mode});
  object["cache"] = describe_cache("cache", request.runtime.cache, rows);
  for (const std::string& file : request.runtime.shipped)
    object["shipped"].push_back(describe_cache("shipped", file, rows));
  for (const std::string& line : info.missing) rows.push_back({"missing", line});
  request.json ? print_json(object) : print_out("{}", table(rows));
  return 0;
}

int show_workload(const Request& request) {
  print_out("{}", request.workload().text());
  return 0;
}

int run_bench(const Request& request) {
  const Workload workload = request.workload();
  std::size_t done = 0;
  const std::vector<Measurement> results = bench(workload, request.deployment, [&](const Measurement& item) {
    if (is_quiet()) return;
    print_to(stderr, "{}/{}, {}: {}\n", ++done, workload.size(), item.id,
             item.ok ? fmt::format("{:.2f} us", item.time_us) : item.detail);
  });

  Json cases = Json::array();
  std::vector<Row> rows{{"case", "check", "us", "TFLOP/s", "GB/s", "origin", "config"}};
  for (const Measurement& item : results) {
    cases.push_back(measurement_json(item));
    const auto timed = [&](double value, int places) {
      return item.ok ? fmt::format("{:.{}f}", value, places) : "-";
    };
    rows.push_back({item.id, item.ok ? "ok" : "FAILED", timed(item.time_us, 2),
                    timed(item.flops / item.time_us / 1e6, 1), timed(item.bytes / item.time_us / 1e3, 0),
                    std::string(to_string(item.origin)), item.config});
  }
  const bool ok = std::all_of(results.begin(), results.end(), std::mem_fn(&Measurement::ok));
  request.json ? print_json({{"ok", ok}, {"cases", cases}}) : print_out("{}", table(rows));
  return ok ? 0 : kFailure;
}

int run_inspect(const Request& request) {
  if (request.svg && (request.emit != Emit::trials || request.json))
    throw Error(ErrorKind::invalid_argument,
                "--svg draws searches; use it with --emit trials, and without --json");
  const std::vector<Inspection> items = inspect(request.workload(), request.emit, request.deployment);
  if (request.svg) {
    print_out("{}", trials_svg(items));
    return 0;
  }
  if (request.json) {
    Json cases = Json::array();
    for (const Inspection& item : items) cases.push_back(inspection_json(item, request.emit));
    print_json({{"cases", cases}});
    return 0;
  }
  // The headings are comments in CUDA C++, PTX and SASS alike, so that one case's output is a valid file.
  std::map<std::string, std::string> first_ids;
  for (const Inspection& item : items) {
    print_out("// case {}: {} ({})\n", item.id, item.config, to_string(item.origin));
    const auto [first, fresh] = first_ids.emplace(item.key, item.id);
    if (request.emit == Emit::trials) {
      print_out("{}", trials_table(item.trials, item.origin == Origin::heuristic ? "" : item.config));
    } else if (!fresh) {
      print_out("// The same kernel as case {}.\n", first->second);
    } else {
      print_out("{}\n", request.emit == Emit::resources ? resources_table(item.resources) : item.text);
    }
  }
  return 0;
}

}  // namespace hotforge::cli
