// Records to rows and back.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cache/database.h"
#include "cache/maintenance.h"

namespace hotforge::cache {

// Reading passes over a row that fails its checksum, and notes it in Database::damage(). The functions that
// read a whole table give it oldest first and, under Access::salvage, go on past pages that cannot be read.

Counts count_rows(const Database& database);
/// Checks the structure and every row, and gives a line for each fault.
std::vector<std::string> faults_of(const Database& database);

/// Of those that a driver with this Gpu::cuda loads, the newest compiler's.
std::optional<Binary> read_binary(const Database& database, const std::string& key, int cuda = 0);
std::optional<Binary> read_binary(const Database& database, const std::string& key,
                                  const std::string& compiler);
void for_each_binary(const Database& database, const std::function<void(Binary)>& visit);
/// These are not checked.
std::vector<BinaryEntry> binary_entries(const Database& database);
/// Replaces any with the same key and compiler.
void write_binary(Database& database, const Binary& binary);

std::optional<Tuning> read_tuning(const Database& database, const TuningKey& key);
/// Those with the key's operation, variant and architecture, and if `same_bucket` its bucket and GPU too,
/// newest first. One is left out if it is superseded: if another is for the same search with the key's
/// digest.
std::vector<Tuning> related_tunings(const Database& database, const TuningKey& key, bool same_bucket);
std::vector<Tuning> all_tunings(const Database& database);
/// Does nothing, and returns false, if the key has a tuning. In a file, call it within a transaction.
bool add_tuning(Database& database, const Tuning& tuning);
void remove_tuning(Database& database, const TuningKey& key);
/// Those that related_tunings() leaves out for keys with this digest.
void remove_superseded(Database& database, const std::string& digest);

/// What stands for a key in its trials' rows. They are many, and the key is long.
std::string search_id(const TuningKey& key);

struct TrialRow {
  std::string search;
  std::string digest;
  Trial trial;
};

std::vector<Trial> read_trials(const Database& database, const TuningKey& key);
std::vector<TrialRow> all_trials(const Database& database);
/// Returns false if the search has a sound trial of that config, and it is not to be replaced.
bool write_trial(Database& database, const TrialRow& row, bool replace);

/// Those that hold on this model. A damaged one is given too, as wrong, since that is the safe reading.
std::vector<Verdict> read_verdicts(const Database& database, const std::string& model);
std::vector<Verdict> all_verdicts(const Database& database);
/// Does nothing unless it is the first on its check, or overrules the one there.
void write_verdict(Database& database, const Verdict& verdict);

}  // namespace hotforge::cache
