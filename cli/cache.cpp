// `hotforge cache ...`
#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "output.h"

namespace hotforge::cli {
namespace {

bool exists(const std::string& file) {
  std::error_code ignored;
  return std::filesystem::exists(file, ignored);
}

// The named files, or else those that a call would read. The writable one may be yet to come.
std::vector<std::string> files_of(const Request& request) {
  if (!request.files.empty()) return request.files;
  std::vector<std::string> files = request.runtime.shipped;
  if (exists(request.runtime.cache)) files.insert(files.begin(), request.runtime.cache);
  return files;
}

// For a command that has no other file to work on.
const std::string& writable_of(const Request& request) {
  if (request.runtime.cache.empty()) {
    throw Error(ErrorKind::invalid_argument,
                "there is no writable cache; set HOTFORGE_CACHE or pass --cache");
  }
  return request.runtime.cache;
}

Json counts_json(const std::string& file, const CacheCounts& counts) {
  return {
      {"file", file}, {"kernels", counts.kernels}, {"tunings", counts.tunings}, {"trials", counts.trials}};
}

std::string counts_text(const CacheCounts& counts) {
  return fmt::format("{}, {}, {}", counted(counts.kernels, "kernel"), counted(counts.tunings, "tuning"),
                     counted(counts.trials, "trial"));
}

int report_change(const Request& request, const std::string& file, std::string_view verb,
                  const CacheCounts& counts) {
  const auto bytes = static_cast<std::int64_t>(exists(file) ? std::filesystem::file_size(file) : 0);
  Json object = counts_json(file, counts);
  object["bytes"] = bytes;
  request.json ? print_json(object)
               : print_out("{} {}; {} is {}\n", verb, counts_text(counts), file, size_text(bytes));
  return 0;
}

Json listing_json(const std::string& file, const CacheListing& listing) {
  Json object{{"file", file},
              {"bytes", listing.bytes},
              {"tunings", Json::array()},
              {"kernels", Json::array()},
              {"trials", listing.trials}};
  for (const CacheListing::Tuning& row : listing.tunings) {
    object["tunings"].push_back({{"op", row.op},
                                 {"variant", row.variant},
                                 {"sizes", row.sizes},
                                 {"gpu", row.gpu},
                                 {"config", row.config},
                                 {"time_us", row.time_us},
                                 {"default_us", row.default_us},
                                 {"stale", row.stale}});
  }
  for (const CacheListing::Kernel& row : listing.kernels) {
    object["kernels"].push_back({{"key", row.key},
                                 {"name", row.name},
                                 {"architecture", row.architecture},
                                 {"nvrtc", row.nvrtc},
                                 {"bytes", row.bytes},
                                 {"has_ptx", row.has_ptx},
                                 {"stale", row.stale}});
  }
  return object;
}

void print_listing(const std::string& file, const CacheListing& listing) {
  print_out("{}: {}, {}\n", file,
            counts_text({std::ssize(listing.kernels), std::ssize(listing.tunings), listing.trials}),
            size_text(listing.bytes));
  std::map<std::string, std::vector<Row>> kinds;
  for (const CacheListing::Tuning& row : listing.tunings) {
    std::vector<Row>& rows = kinds[fmt::format("{} {}, on the {}", row.op, row.variant, row.gpu)];
    if (rows.empty()) rows.push_back({"sizes", "us", "gain", "state", "config"});
    rows.push_back({row.sizes, fmt::format("{:.2f}", row.time_us), gain_text(row.default_us, row.time_us),
                    row.stale ? "stale" : "current", row.config});
  }
  for (const auto& [kind, rows] : kinds) print_out("\n{}\n{}", kind, table(rows, "  "));

  std::vector<Row> rows{{"key", "name", "target", "NVRTC", "size", "PTX", "state"}};
  for (const CacheListing::Kernel& row : listing.kernels) {
    rows.push_back({row.key, row.name, row.architecture, row.nvrtc, size_text(row.bytes),
                    row.has_ptx ? "yes" : "no", row.stale ? "stale" : "current"});
  }
  if (rows.size() > 1) print_out("\nkernels\n{}", table(rows, "  "));
}

}  // namespace

int cache_list(const Request& request) {
  const std::vector<std::string> files = files_of(request);
  if (files.empty() && !request.json) {
    const std::string& file = request.runtime.cache;
    print_out("{}\n", file.empty() ? "no cache is set" : file + ": not made yet");
  }
  Json list = Json::array();
  for (const std::string& file : files) {
    const CacheListing listing = list_cache(file);
    request.json ? list.push_back(listing_json(file, listing)) : print_listing(file, listing);
  }
  if (request.json) print_json({{"files", list}});
  return 0;
}

int cache_verify(const Request& request) {
  std::vector<std::string> files = files_of(request);
  // Checking nothing must not pass for a sound cache.
  if (files.empty()) files.push_back(writable_of(request));
  bool ok = true;
  Json list = Json::array();
  for (const std::string& file : files) {
    const CacheVerdict verdict = verify_cache(file);
    ok = ok && verdict.faults.empty();
    list.emplace_back(counts_json(file, verdict.checked))["faults"] = verdict.faults;
    if (request.json) continue;
    if (verdict.faults.empty()) print_out("{}: sound; {}\n", file, counts_text(verdict.checked));
    for (const std::string& fault : verdict.faults) print_out("{}\n", fault);
  }
  if (request.json) print_json({{"ok", ok}, {"files", list}});
  return ok ? 0 : kFailure;
}

int cache_prune(const Request& request) {
  const std::string& file = writable_of(request);
  return report_change(request, file, "removed",
                       exists(file) ? prune_cache(file, request.prune) : CacheCounts());
}

int cache_covers(const Request& request) {
  const Coverage found = coverage(request.workload(), request.deployment);
  const bool complete = found.misses.empty();
  const bool covered = complete && (!request.strict || found.uncovered.empty());
  const std::vector<std::string> files = files_of(request);
  Json misses = Json::array();
  std::vector<Row> rows{{"case", "sizes", "missing kernel", "config"}};
  for (const Miss& miss : found.misses) {
    misses.push_back({{"id", miss.id}, {"sizes", miss.sizes}, {"config", miss.config}, {"key", miss.key}});
    rows.push_back({miss.id, miss.sizes, miss.key, miss.config});
  }
  if (request.json) {
    print_json({{"covered", covered},
                {"buckets", found.buckets},
                {"kernels", found.kernels},
                {"files", files},
                {"misses", misses},
                {"uncovered", found.uncovered}});
  } else {
    const char* verdict = !covered ? "not covered" : found.uncovered.empty() ? "covered" : "partly covered";
    print_out("{}{}: {} of {} for {} {} {}\n", complete ? "" : table(rows), verdict,
              complete ? found.kernels : std::ssize(found.misses), counted(found.kernels, "kernel"),
              counted(found.buckets, "bucket"), complete ? "found in" : "missing from",
              files.empty() ? "no cache" : fmt::format("{}", fmt::join(files, ", ")));
    for (const std::string& gap : found.uncovered) print_out("  {}\n", gap);
  }
  return covered ? 0 : kFailure;
}

int cache_export(const Request& request) {
  ExportOptions options{.ptx = request.ptx, .force = request.force};
  if (request.input) {
    options.workload = request.workload();
  } else if (!request.deployment.target.empty()) {
    warn("--target chooses nothing without --for, so every GPU's kernels are exported");
  }
  return report_change(request, request.out, "wrote", export_cache(request.out, options, request.deployment));
}

int cache_merge(const Request& request) {
  return report_change(request, request.runtime.cache, "added",
                       merge_caches(request.runtime.cache, request.files));
}

}  // namespace hotforge::cli
