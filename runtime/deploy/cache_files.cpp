#include "hotforge/cache_files.h"

#include <set>

#include "base/text.h"
#include "cache/maintenance.h"
#include "runtime/deploy/needs.h"

namespace hotforge {
namespace {

CacheCounts public_counts(const cache::Counts& counts) {
  return {counts.binaries, counts.tunings, counts.trials};
}

detail::KernelStore& own_kernels() { return Runtime::global().engine().kernels(); }

void keep_only(const Workload& workload, const Deployment& deployment, cache::ExportOptions& options) {
  deploy::Environment environment(deployment, Mode::frozen);
  const std::vector<deploy::Reached> buckets = deploy::buckets_of(workload);
  const deploy::Needs needs = needs_of(environment, buckets, deploy::Choice::best);
  require_right_kernels(environment, needs);
  if (const std::vector<Miss> misses = misses_of(environment, needs); !misses.empty()) {
    fail(ErrorKind::cache,
         "the caches lack {} of the workload's {} kernels for the {}, such as that of case {}; pre-warm "
         "before exporting",
         misses.size(), needs.kernels.size(), environment.gpu.model, misses.front().id);
  }
  options.tunings = needs.tunings;
  options.binaries.emplace();
  for (const deploy::Need& need : needs.kernels) options.binaries->push_back(need.key);
}

}  // namespace

CacheListing list_cache(const std::string& file) {
  const cache::Listing rows = cache::list(checked_path("file", file));
  CacheListing listing{.bytes = rows.file_bytes, .trials = rows.trials};
  std::set<std::string> current;
  for (const cache::BinaryEntry& row : rows.binaries) {
    const bool stale = !own_kernels().is_current(row);
    if (!stale) current.insert(row.key);
    listing.kernels.push_back({row.key, row.name, row.target, row.compiler, row.bytes, row.has_ptx, stale});
  }
  for (const cache::Tuning& row : rows.tunings) {
    const bool stale = row.key.digest != own_kernels().compiler().digest() && !current.contains(row.binary);
    listing.tunings.push_back({row.key.op, row.key.variant, row.key.bucket, row.key.gpu.model, row.config,
                               row.time_us, row.default_us, stale});
  }
  return listing;
}

CacheVerdict verify_cache(const std::string& file) {
  cache::Verification verification = cache::verify(checked_path("file", file));
  return {public_counts(verification.checked), std::move(verification.faults)};
}

CacheCounts prune_cache(const std::string& file, const PruneOptions& options) {
  cache::PruneOptions chosen{.max_bytes = options.max_bytes};
  if (options.stale) {
    chosen.stale = {own_kernels().compiler().digest(),
                    [](const cache::BinaryEntry& entry) { return own_kernels().is_current(entry); }};
  }
  return public_counts(cache::prune(checked_path("file", file), chosen));
}

CacheCounts merge_caches(const std::string& into, const std::vector<std::string>& sources) {
  for (const std::string& source : sources) checked_path("a file to merge", source);
  return public_counts(cache::merge(checked_path("into", into), sources));
}

CacheCounts export_cache(const std::string& out, const ExportOptions& options, const Deployment& deployment) {
  checked_path("the file to write", out);
  detail::Engine& engine = deploy::runtime_of(deployment).engine();
  cache::ExportOptions chosen{
      .ptx = options.ptx, .force = options.force, .digest = engine.kernels().compiler().digest()};
  if (options.workload) keep_only(*options.workload, deployment, chosen);
  return public_counts(cache::export_file(engine.cache().files(), out, chosen));
}

}  // namespace hotforge
