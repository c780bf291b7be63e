// Joins the search to the compiler and the cache.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "driver/buffer.h"
#include "runtime/engine.h"

namespace hotforge::detail {
namespace {

using std::chrono::milliseconds;
using Status = tuner::SearchResult::Status;

/// For another process's search of the same key.
constexpr milliseconds kLongestWait = std::chrono::minutes(5);

class ProblemCandidates final : public tuner::Candidates {
 public:
  ProblemCandidates(Engine& engine, const Problem& problem, const driver::Context& context,
                    const cache::TuningKey& key, const tuner::SearchOptions& options)
      : engine_(engine),
        problem_(problem),
        context_(context),
        key_(key),
        retune_(options.retune),
        memory_share_(options.memory_share) {}

  std::vector<tuner::Built> build(std::span<const Config> configs) override {
    std::vector<jit::Source> sources;
    for (const Config& config : configs) sources.push_back(problem_.source(context_.gpu, config));
    fetched_ = engine_.kernels().get_all(sources, context_.gpu);
    std::vector<tuner::Built> built(configs.size());
    std::transform(fetched_.begin(), fetched_.end(), built.begin(),
                   [&](const Fetched& fetched) { return judge(fetched); });
    return built;
  }

  std::unique_ptr<Launcher> load(const Config& config) override {
    const BinaryPtr binary = engine_.kernels().get(problem_.source(context_.gpu, config), context_.gpu);
    return problem_.launcher(context_.gpu, config, engine_.kernels().load(*binary, context_));
  }

  std::unique_ptr<TestInputs> test_inputs(Stream stream) override {
    // Inputs that outgrow L2 by themselves need no second copy, which would double each replay's time.
    const auto bytes = static_cast<std::size_t>(std::min(problem_.work().bytes, 1e15));
    TestSetup setup =
        engine_.test_setup(context_, stream, bytes < tuner::kRotateBytes ? tuner::kRotateBytes : 0);
    // Finding out by allocating would, for a moment, leave the GPU's other users nothing.
    setup.max_bytes = static_cast<std::size_t>(memory_share_ * static_cast<double>(driver::free_memory()));
    setup.expect_room(bytes * setup.copies_for(static_cast<double>(bytes)));
    return problem_.test_inputs(setup);
  }

  std::vector<cache::Trial> recorded() override {
    return retune_ ? engine_.cache().own_trials(key_) : engine_.cache().trials(key_);
  }

  // The verdict goes first: a search that is killed between the two then tries the candidate again.
  void record(const cache::Trial& trial) override {
    if (trial.status == cache::Trial::Status::wrong) {
      engine_.record({.model = key_.gpu.model,
                      .binary = trial.binary,
                      .bucket = key_.bucket,
                      .config = trial.config,
                      .detail = trial.detail});
    } else if (retune_ && trial.status == cache::Trial::Status::timed && trial.detail.empty()) {
      overrule(trial);
    }
    engine_.cache().store_trial(key_, trial);
  }

  std::string objection(const std::string& binary) override {
    for (const cache::Verdict& verdict : engine_.cache().wrong_on(key_.gpu.model)) {
      if (verdict.binary != binary) continue;
      return fmt::format("its kernel gave a wrong answer with {}{}{}", verdict.config,
                         verdict.bucket.empty() ? "" : " at sizes ", verdict.bucket);
    }
    return {};
  }

 private:
  // A pass at other sizes, or with another config, says nothing of the check that failed.
  void overrule(const cache::Trial& passed) {
    for (cache::Verdict& verdict : engine_.cache().wrong_on(key_.gpu.model)) {
      if (verdict.binary != passed.binary || verdict.config != passed.config) continue;
      if (!verdict.bucket.empty() && verdict.bucket != key_.bucket) continue;
      verdict.wrong = false;
      verdict.detail.clear();
      engine_.cache().store_verdict(verdict);
    }
    engine_.review_plans(key_.gpu.model);
  }

  [[nodiscard]] tuner::Built judge(const Fetched& fetched) const {
    if (fetched.binary && !problem_.search_policy().rejects_spills) return {fetched.binary->key, ""};
    if (fetched.binary) return {fetched.binary->key, jit::read_report(fetched.binary->log).flaw()};
    try {
      std::rethrow_exception(fetched.error);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::compile) throw;
      return {"", error.what()};
    }
  }

  Engine& engine_;
  const Problem& problem_;
  const driver::Context& context_;
  const cache::TuningKey& key_;
  bool retune_;
  double memory_share_;
  /// Keeps the binaries in memory for load().
  std::vector<Fetched> fetched_;
};

void set_winner(tuner::SearchResult& result, const cache::Tuning& tuning) {
  result.winner = {tuning.config, cache::Trial::Status::timed, tuning.time_us, "", tuning.binary};
  result.default_us = tuning.default_us;
}

std::string case_json(const Problem& problem) {
  nlohmann::ordered_json object{{"op", problem.operation().name}};
  problem.write_case(object);
  return object.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace

bool Engine::is_provisional(const cache::Tuning& tuning) {
  return std::ranges::any_of(cache_.trials(tuning.key), [&](const cache::Trial& trial) {
    return trial.config == tuning.config && trial.detail == tuner::kBestSoFar;
  });
}

tuner::SearchResult Engine::tune(const Problem& problem, const driver::Context& context, const Config& pins,
                                 const tuner::SearchOptions& options) {
  const Gpu& gpu = context.gpu;
  const cache::TuningKey key = tuning_key(problem, gpu, pins);
  const std::vector<Config> configs = problem.select(gpu, pins).candidates;

  // Two searches at once would spoil each other's times. The slots outlive every engine.
  static auto* const devices = new Slots<int, bool>;
  const auto arrival = std::chrono::steady_clock::now();
  const auto turn = devices->lock(context.device);
  const auto left =
      std::chrono::duration_cast<milliseconds>(options.deadline - std::chrono::steady_clock::now());
  const cache::KeyLock lock = cache_.lock(key.text(), std::clamp(left, milliseconds(0), kLongestWait));
  const auto waited = std::chrono::steady_clock::now() - arrival;

  const std::optional<cache::Tuning> stored = cache_.find_tuning(key);
  const std::optional<Resolution> best = options.retune ? std::nullopt : try_resolve(problem, gpu, pins);
  if (best && best->origin <= Origin::tuned && (best->tuning || stored) &&
      !(stored && is_provisional(*stored))) {
    const cache::Tuning& known = best->tuning ? *best->tuning : *stored;
    tuner::SearchResult result{.status = Status::known, .trials = cache_.trials(known.key)};
    set_winner(result, known);
    return result;
  }
  // That search's running trial would look like a crashed one.
  if (lock.timed_out())
    return {.status = Status::out_of_time, .detail = "another process is still tuning it"};

  const driver::ContextScope entered(context);
  ProblemCandidates candidates(*this, problem, context, key, options);
  tuner::SearchOptions limited = options;
  limited.budget_seconds = problem.search_policy().budget_seconds;
  limited.start += waited;
  tuner::SearchResult result = tuner::search(configs, candidates, limited);
  if (!result.has_winner()) return result;

  ++tunings_;
  const cache::Trial& winner = result.winner;
  const cache::Tuning found{key,           winner.config,     winner.time_us, result.default_us,
                            winner.binary, case_json(problem)};
  // What was stored is to be retuned, or no longer applies. It has stayed until there is better.
  if (stored) {
    cache_.replace_tuning(found);
  } else {
    set_winner(result, cache_.store_tuning(found));
  }
  table_.drop_guesses();
  log::write(log::Level::info, fmt::format("tuned {}: {} takes {:.1f} us, and the default {:.1f} us",
                                           key.text(), winner.config, winner.time_us, result.default_us));
  return result;
}

}  // namespace hotforge::detail
