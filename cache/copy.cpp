#include "cache/copy.h"

#include <fmt/core.h>

#include <set>

#include "base/log.h"
#include "cache/tables.h"

namespace hotforge::cache {
namespace {

// The destination may be in use, so it is locked for only this many binaries at a time.
constexpr std::size_t kBinariesPerTransaction = 32;

bool improves(const Binary& binary, const Database& into) {
  const std::optional<Binary> present = read_binary(into, binary.key, binary.compiler);
  return !present || (present->ptx.empty() && !binary.ptx.empty());
}

void copy_binaries(const Database& from, Database& into, const ExportOptions& options, Counts& added) {
  std::set<std::string> chosen;
  if (options.binaries) chosen.insert(options.binaries->begin(), options.binaries->end());
  std::vector<Binary> batch;
  const auto flush = [&] {
    std::erase_if(batch, [&](const Binary& binary) { return !improves(binary, into); });
    into.transaction([&] {
      for (const Binary& binary : batch) write_binary(into, binary);
    });
    added.binaries += std::ssize(batch);
    batch.clear();
  };
  for_each_binary(from, [&](Binary binary) {
    if (options.binaries && !chosen.contains(binary.key)) return;
    if (!options.ptx) binary.ptx.clear();
    batch.push_back(std::move(binary));
    if (batch.size() == kBinariesPerTransaction) flush();
  });
  flush();
}

void copy_searches(const Database& from, Database& into, bool replace, const ExportOptions& options,
                   Counts& added) {
  std::set<std::string> chosen;
  for (const TuningKey& key : options.tunings.value_or(std::vector<TuningKey>()))
    chosen.insert(search_id(key));
  const auto wanted = [&](const std::string& search) { return !options.tunings || chosen.contains(search); };
  const std::vector<Tuning> tunings = all_tunings(from);
  const std::vector<TrialRow> trials = all_trials(from);
  into.transaction([&] {
    for (const Tuning& tuning : tunings) {
      if (!wanted(search_id(tuning.key))) continue;
      if (replace) remove_tuning(into, tuning.key);
      if (add_tuning(into, tuning)) ++added.tunings;
    }
    for (const TrialRow& row : trials) {
      if (wanted(row.search) && write_trial(into, row, replace)) ++added.trials;
    }
  });
}

}  // namespace

// In this order, a reader meets no binary before its verdict, and no tuning before its binary.
void copy_rows(const Database& from, Database& into, Precedence precedence, const ExportOptions& options,
               Counts& added) {
  const std::vector<Verdict> verdicts = all_verdicts(from);
  into.transaction([&] {
    for (const Verdict& verdict : verdicts) write_verdict(into, verdict);
  });
  copy_binaries(from, into, options, added);
  copy_searches(from, into, precedence == Precedence::source, options, added);
}

void warn_of_damage(const Database& database) {
  const std::vector<std::string>& damage = database.damage();
  if (damage.empty()) return;
  const std::string more = damage.size() > 1 ? fmt::format(" ({} faults in all)", damage.size()) : "";
  log::write(log::Level::warn, fmt::format("leaving out what is damaged{}: {}", more, damage.front()));
}

}  // namespace hotforge::cache
