#include "cache/tables.h"

#include <fmt/core.h>
#include <zstd.h>

#include <algorithm>
#include <memory>
#include <new>
#include <set>

#include "base/hash.h"
#include "cache/rows.h"

namespace hotforge::cache {
namespace {

// Writing is on the path of a first call, so the slow levels are out.
constexpr int kCompressionLevel = 6;
// Far above any kernel, and a bound on what a damaged frame can make us allocate.
constexpr unsigned long long kMaxUnpackedBytes = 256 << 20;

constexpr const char* kKeyMatches =
    "op = ? AND variant = ? AND arch = ? AND bucket = ? AND model = ? AND sms = ? AND digest = ?";

std::string pack(std::string_view bytes) {
  if (bytes.empty()) return {};
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, kCompressionLevel);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  const std::size_t size =
      ZSTD_compress2(context.get(), frame.data(), frame.size(), bytes.data(), bytes.size());
  if (ZSTD_isError(size) != 0) throw std::bad_alloc();
  frame.resize(size);
  return frame;
}

// Returns false if the frame is damaged.
bool unpack(std::string_view frame, std::string& bytes) {
  if (frame.empty()) return true;
  // zstd's values for "unknown" and "error" are above the limit too.
  const unsigned long long size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size > kMaxUnpackedBytes) return false;
  bytes.resize(size);
  return ZSTD_decompress(bytes.data(), bytes.size(), frame.data(), frame.size()) == size;
}

std::string cubin_hash(const Binary& binary) { return hash128(binary.key + binary.cubin); }

std::optional<Binary> binary_from(const Database& database, const Row& row) {
  Binary binary{.key = row.text(0), .name = row.text(2), .target = row.text(3), .compiler = row.text(1)};
  if (row.sound() && unpack(row.text(5), binary.source) && unpack(row.text(6), binary.log) &&
      unpack(row.text(7), binary.cubin) && unpack(row.text(8), binary.ptx) &&
      cubin_hash(binary) == row.text(4)) {
    return binary;
  }
  database.note_damage(fmt::format("a damaged kernel, {} with key {}", binary.name, binary.key));
  return std::nullopt;
}

Trial::Status read_status(std::string_view text) {
  using enum Trial::Status;
  for (const Trial::Status status : {started, timed, rejected, wrong}) {
    if (text == to_string(status)) return status;
  }
  return failed;
}

// Moves out those for whose search there is another with this digest.
std::vector<Tuning> take_superseded(std::vector<Tuning>& tunings, const std::string& digest) {
  std::vector<Tuning> superseded;
  const auto is_own = [&](const Tuning& tuning) { return tuning.key.digest == digest; };
  if (std::ranges::all_of(tunings, is_own)) return superseded;
  std::set<std::string> searches;
  for (const Tuning& tuning : tunings) {
    if (is_own(tuning)) searches.insert(search_id(tuning.key));
  }
  std::erase_if(tunings, [&](const Tuning& tuning) {
    TuningKey own = tuning.key;
    own.digest = digest;
    if (is_own(tuning) || !searches.contains(search_id(own))) return false;
    superseded.push_back(tuning);
    return true;
  });
  return superseded;
}

// The three functions that follow give visitors that gather the rows' records.
RowVisitor gather(const Database& database, std::vector<Tuning>& tunings) {
  return [&](const Row& row) {
    if (!row.sound()) return database.note_damage(fmt::format("a damaged tuning, in row {}", row.id()));
    const Gpu gpu{row.text(4), static_cast<int>(row.integer(2)), static_cast<int>(row.integer(5))};
    tunings.push_back({{row.text(0), row.text(1), row.text(3), gpu, row.text(6)},
                       row.text(7),
                       row.real(8),
                       row.real(9),
                       row.text(10),
                       row.text(11)});
  };
}

RowVisitor gather(const Database& database, std::vector<TrialRow>& trials) {
  return [&](const Row& row) {
    if (!row.sound()) return database.note_damage(fmt::format("a damaged trial, in row {}", row.id()));
    trials.push_back({row.text(0),
                      row.text(1),
                      {row.text(2), read_status(row.text(3)), row.real(4), row.text(5), row.text(6)}});
  };
}

RowVisitor gather(const Database& database, std::vector<Verdict>& verdicts) {
  return [&](const Row& row) {
    Verdict& verdict = verdicts.emplace_back(Verdict{row.text(0), row.text(1), row.text(2), row.text(3)});
    if (!row.sound()) {
      verdict.detail = "its record is damaged";
      return database.note_damage(fmt::format("a damaged verdict, in row {}", row.id()));
    }
    verdict.wrong = row.integer(4) != 0;
    verdict.time = row.integer(5);
    verdict.detail = row.text(6);
  };
}

template <class Record>
std::vector<Record> records_where(const Database& database, const Table& table, std::string_view condition,
                                  const auto&... values) {
  std::vector<Record> records;
  select_rows(database, table, gather(database, records), condition, values...);
  return records;
}

template <class Record>
std::vector<Record> all_records(const Database& database, const Table& table) {
  std::vector<Record> records;
  scan_rows(database, table, gather(database, records));
  return records;
}

}  // namespace

Counts count_rows(const Database& database) {
  return {database.number("SELECT count(*) FROM binaries"), database.number("SELECT count(*) FROM tunings"),
          database.number("SELECT count(*) FROM trials")};
}

std::vector<std::string> faults_of(const Database& database) {
  std::vector<std::string> faults;
  for (Statement row = database.query("PRAGMA integrity_check(10)"); row.next();) {
    if (row.text(0) != "ok")
      faults.push_back(fmt::format("cache {} is damaged ({})", database.file(), row.text(0)));
  }
  for_each_binary(database, [](const Binary&) {});
  all_tunings(database);
  all_trials(database);
  all_verdicts(database);
  faults.insert(faults.end(), database.damage().begin(), database.damage().end());
  return faults;
}

std::optional<Binary> read_binary(const Database& database, const std::string& key, int cuda) {
  std::vector<std::string> compilers;
  for (Statement row = database.query("SELECT compiler FROM binaries WHERE key = ?", key); row.next();) {
    if (can_load(cuda, row.text(0))) compilers.push_back(row.text(0));
  }
  std::ranges::sort(compilers, std::greater(), cuda_version);
  for (const std::string& compiler : compilers) {
    if (std::optional<Binary> binary = read_binary(database, key, compiler)) return binary;
  }
  return std::nullopt;
}

std::optional<Binary> read_binary(const Database& database, const std::string& key,
                                  const std::string& compiler) {
  std::optional<Binary> binary;
  select_rows(
      database, kBinaries, [&](const Row& row) { binary = binary_from(database, row); },
      "key = ? AND compiler = ?", key, compiler);
  // A damaged index may file a sound row under another key.
  return binary && binary->key == key ? std::move(binary) : std::nullopt;
}

void for_each_binary(const Database& database, const std::function<void(Binary)>& visit) {
  scan_rows(database, kBinaries, [&](const Row& row) {
    if (std::optional<Binary> binary = binary_from(database, row)) visit(*std::move(binary));
  });
}

std::vector<BinaryEntry> binary_entries(const Database& database) {
  std::vector<BinaryEntry> entries;
  Statement row = database.query(
      "SELECT key, name, target, compiler, source, length(log) + length(source) + length(cubin), length(ptx) "
      "FROM binaries ORDER BY id");
  while (row.next()) {
    entries.push_back({row.text(0), row.text(1), row.text(2), row.text(3), "",
                       row.integer(5) + row.integer(6), row.integer(6) > 0});
    unpack(row.text(4), entries.back().source);
  }
  return entries;
}

void write_binary(Database& database, const Binary& binary) {
  replace_row(database, kBinaries, binary.key, binary.compiler, binary.name, binary.target,
              cubin_hash(binary), Blob{pack(binary.source)}, Blob{pack(binary.log)}, Blob{pack(binary.cubin)},
              Blob{pack(binary.ptx)});
}

std::optional<Tuning> read_tuning(const Database& database, const TuningKey& key) {
  const auto found = records_where<Tuning>(database, kTunings, kKeyMatches, key.op, key.variant, key.gpu.arch,
                                           key.bucket, key.gpu.model, key.gpu.sms, key.digest);
  return found.empty() ? std::nullopt : std::optional(found.front());
}

std::vector<Tuning> related_tunings(const Database& database, const TuningKey& key, bool same_bucket) {
  const std::string variant = "op = ? AND variant = ? AND arch = ?";
  std::vector<Tuning> tunings =
      same_bucket
          ? records_where<Tuning>(database, kTunings, variant + " AND bucket = ? AND model = ? AND sms = ?",
                                  key.op, key.variant, key.gpu.arch, key.bucket, key.gpu.model, key.gpu.sms)
          : records_where<Tuning>(database, kTunings, variant, key.op, key.variant, key.gpu.arch);
  std::ranges::reverse(tunings);
  take_superseded(tunings, key.digest);
  return tunings;
}

std::vector<Tuning> all_tunings(const Database& database) { return all_records<Tuning>(database, kTunings); }

bool add_tuning(Database& database, const Tuning& tuning) {
  const TuningKey& key = tuning.key;
  if (read_tuning(database, key)) return false;
  replace_row(database, kTunings, key.op, key.variant, key.gpu.arch, key.bucket, key.gpu.model, key.gpu.sms,
              key.digest, tuning.config, tuning.time_us, tuning.default_us, tuning.binary, tuning.case_json);
  return true;
}

void remove_tuning(Database& database, const TuningKey& key) {
  database.run(std::string("DELETE FROM tunings WHERE ") + kKeyMatches, key.op, key.variant, key.gpu.arch,
               key.bucket, key.gpu.model, key.gpu.sms, key.digest);
}

void remove_superseded(Database& database, const std::string& digest) {
  std::vector<Tuning> tunings = all_tunings(database);
  for (const Tuning& tuning : take_superseded(tunings, digest)) remove_tuning(database, tuning.key);
}

std::string search_id(const TuningKey& key) {
  return hash128(fmt::format("{}\n{}\n{}\n{}\n{}\n{}\n{}", key.op, key.variant, key.gpu.arch, key.bucket,
                             key.gpu.model, key.gpu.sms, key.digest));
}

std::vector<Trial> read_trials(const Database& database, const TuningKey& key) {
  std::vector<Trial> trials;
  for (TrialRow& row : records_where<TrialRow>(database, kTrials, "search = ?", search_id(key)))
    trials.push_back(std::move(row.trial));
  return trials;
}

std::vector<TrialRow> all_trials(const Database& database) {
  return all_records<TrialRow>(database, kTrials);
}

bool write_trial(Database& database, const TrialRow& row, bool replace) {
  const Trial& trial = row.trial;
  if (!replace &&
      !records_where<TrialRow>(database, kTrials, "search = ? AND config = ?", row.search, trial.config)
           .empty()) {
    return false;
  }
  replace_row(database, kTrials, row.search, row.digest, trial.config, to_string(trial.status), trial.time_us,
              trial.detail, trial.binary);
  return true;
}

std::vector<Verdict> read_verdicts(const Database& database, const std::string& model) {
  return records_where<Verdict>(database, kVerdicts, "model IN (?, '')", model);
}

std::vector<Verdict> all_verdicts(const Database& database) {
  return all_records<Verdict>(database, kVerdicts);
}

void write_verdict(Database& database, const Verdict& verdict) {
  const auto present =
      records_where<Verdict>(database, kVerdicts, "model = ? AND binary = ? AND bucket = ? AND config = ?",
                             verdict.model, verdict.binary, verdict.bucket, verdict.config);
  if (!present.empty() && !verdict.overrules(present.front())) return;
  replace_row(database, kVerdicts, verdict.model, verdict.binary, verdict.bucket, verdict.config,
              verdict.wrong ? 1 : 0, verdict.time, verdict.detail);
}

}  // namespace hotforge::cache
