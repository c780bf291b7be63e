// Both ends of the conversation, in lines of JSON. The parent sends the settings, then one case at a time.
// The child answers each with its steps, and then a result or an error. Trials go through the cache file.
// In place of the settings, the parent may ask which GPU is here.
#include "runtime/deploy/worker.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "jit/toolkit.h"
#include "runtime/deploy/channel.h"

namespace hotforge::deploy {
namespace {

namespace fs = std::filesystem;
using Seconds = std::chrono::duration<double>;
using Stage = tuner::Progress::Stage;
using workload::case_text;

/// For the steps that run no candidate: starting CUDA, the reference, and waiting for another process.
constexpr Seconds kLongestStep = std::chrono::minutes(10);
/// Past the budget, for a search that is choosing among its finalists.
constexpr Seconds kGrace{2};
/// In a search with a budget, a candidate has hung once it has taken this long, and so many times as long as
/// any before it.
constexpr Seconds kLeastPatience{5};
constexpr int kPatienceFactor = 10;
/// Workers that one case may lose with no candidate to blame.
constexpr int kUnexplainedLosses = 2;

std::string find_program(const PrewarmOptions& options) {
  if (!options.program.empty()) return options.program;
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(&kLongestStep, &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  std::error_code ignored;
  const bool shared = object != nullptr && *object->l_name != '\0';
  const fs::path folder = fs::canonical(shared ? object->l_name : "/proc/self/exe", ignored).parent_path();
  for (const char* place : {"hotforge", "../bin/hotforge", "../../bin/hotforge"}) {
    if (fs::is_regular_file(folder / place, ignored)) return folder / place;
  }
  fail(ErrorKind::unavailable,
       "tuning runs in the hotforge program, which is not in {} or its ../bin; install it, give its path as "
       "the "
       "option `program`, or turn tuning off",
       folder.native());
}

// A path as its bytes, since it need not be the UTF-8 that a JSON string is.
Json bytes(const std::string& path) { return std::vector<std::uint8_t>(path.begin(), path.end()); }
std::string path(const Json& bytes) {
  const auto list = bytes.get<std::vector<std::uint8_t>>();
  return {list.begin(), list.end()};
}

Json settings_of(Environment& environment) {
  const cache::Files& files = environment.engine.cache().files();
  Json settings{
      {"cache", bytes(files.writable)},
      {"shipped", Json::array()},
      {"templates", bytes(environment.engine.options().templates)},
      {"watchdog", environment.engine.options().watchdog},
      {"digest", environment.engine.kernels().compiler().digest()},
      {"nvrtc",
       bytes(fs::path(jit::nvrtc_info(environment.gpu.cuda, environment.gpu.target()).path).parent_path())},
      {"device", *environment.device}};
  for (const std::string& file : files.shipped) settings["shipped"].push_back(bytes(file));
  return settings;
}

Json step_of(const tuner::Progress& progress) {
  std::string words =
      fmt::format("candidate {}/{}", std::min(progress.done + 1, progress.total), progress.total);
  if (progress.stage == Stage::preparing) words = "making inputs";
  if (progress.stage == Stage::compiling) words = fmt::format("loading {} candidates", progress.total);
  if (progress.stage == Stage::screening) words = fmt::format("timing the best {}", progress.total);
  if (progress.stage == Stage::finals) words = "final timings";
  return {
      {"step", words},
      {"on_gpu", progress.stage != Stage::compiling},
      {"candidate", progress.stage == Stage::trying ? progress.trial->config : ""},
      {"passed", progress.stage == Stage::tried && progress.trial->status == cache::Trial::Status::timed}};
}

Search::Status status_of(tuner::SearchResult::Status status) {
  using From = tuner::SearchResult::Status;
  switch (status) {
    case From::tuned: return Search::Status::tuned;
    case From::known: return Search::Status::known;
    case From::out_of_time: return Search::Status::out_of_time;
    case From::out_of_memory: return Search::Status::out_of_memory;
    default: return Search::Status::failed;
  }
}

std::optional<Json> next_message(Channel& other) {
  while (!other.closed()) {
    if (const auto line = other.receive(std::chrono::hours(1))) return Json::parse(*line);
  }
  return std::nullopt;
}

Json local_gpu_reply(int device) {
  const std::optional<LocalGpu> here = local_gpu(device);
  if (!here) return Json::object();
  return {
      {"device", here->device}, {"model", here->gpu.model}, {"sms", here->gpu.sms}, {"cuda", here->gpu.cuda}};
}

void serve(Channel& parent, const Json& settings) {
  RuntimeOptions options{.cache = path(settings.at("cache")),
                         .templates = path(settings.at("templates")),
                         .watchdog = settings.at("watchdog")};
  for (const Json& file : settings.at("shipped")) options.shipped.push_back(path(file));
  jit::hint_nvrtc_folder(path(settings.at("nvrtc")));
  const Runtime runtime(options);
  detail::Engine& engine = runtime.engine();
  if (settings.at("digest") != engine.kernels().compiler().digest()) {
    fail(ErrorKind::unavailable,
         "the hotforge program has other kernels than the library; install both from one build");
  }
  const driver::Context& context = driver::Context::for_device(settings.at("device"));

  std::uint64_t reported = 0;
  const auto reply = [&](Json message) {
    const std::uint64_t compiles = engine.counters().compiles;
    message["compiles"] = compiles - std::exchange(reported, compiles);
    parent.send(case_text(message));
  };
  while (const std::optional<Json> request = next_message(parent)) {
    const tuner::SearchOptions search{
        .progress = [&](const tuner::Progress& progress) { reply(step_of(progress)); },
        // The steady clock is the same in every process.
        .deadline = Clock::time_point(Clock::duration(request->at("deadline").get<Clock::rep>())),
        .retune = request->at("retune"),
        .start = Clock::time_point(Clock::duration(request->at("start").get<Clock::rep>()))};
    const Config pins(request->at("pins").get<std::string>());
    const tuner::SearchResult result =
        engine.tune(*workload::read_case(request->at("case"), 0).problem, context, pins, search);
    reply({{"status", status_of(result.status)},
           {"config", result.winner.config},
           {"time_us", result.winner.time_us},
           {"default_us", result.default_us},
           {"detail", result.detail},
           {"provisional", result.provisional}});
  }
}

}  // namespace

std::optional<LocalGpu> ask_for_local_gpu(int device, const PrewarmOptions& options) {
  std::string program;
  try {
    program = find_program(options);
  } catch (const Error& error) {
    log::warn_once(fmt::format("nothing is tuned: {}", error.what()));
    return std::nullopt;
  }
  Child child(program, "worker");
  child.channel().send(case_text({{"local_gpu", device}}));
  const std::optional<Json> reply = next_message(child.channel());
  if (!reply) fail(ErrorKind::unavailable, "the process that looks for the GPU died ({})", child.end());
  if (reply->contains("error")) throw Error(reply->at("kind"), reply->at("error"));
  if (reply->empty()) return std::nullopt;
  return LocalGpu{reply->at("device"),
                  {.model = reply->at("model"), .sms = reply->at("sms"), .cuda = reply->at("cuda")}};
}

/// One process's go at one case.
struct Worker::Attempt {
  cache::TuningKey key;
  /// Such a search watches the clock itself, and ends with the best so far.
  bool budgeted = false;
  /// The longest that a right candidate has taken, in this process or an earlier one.
  Seconds longest{0};
  /// The config that is running for the first time, if one is.
  std::string candidate;
  std::optional<Search> result;
  /// Without a result: what became of the process.
  std::string loss;
  /// Whether it ended with no word, which may be no fault of the candidate's.
  bool died = false;
};

Worker::Worker(Environment& environment, const PrewarmOptions& options)
    : environment_(environment), options_(options) {}

Worker::~Worker() = default;

Search Worker::tune(const workload::Case& item, Clock::time_point deadline,
                    const std::function<void(const std::string&)>& tick) {
  const cache::TuningKey key =
      environment_.engine.tuning_key(*item.problem, environment_.gpu, environment_.pins);
  const Json request{{"case", workload::write_case(*item.problem, item.id)},
                     {"pins", environment_.pins.text()},
                     {"deadline", deadline.time_since_epoch().count()},
                     {"start", Clock::now().time_since_epoch().count()},
                     {"retune", options_.retune}};
  // Here and not in the process, whose successors must resume its work.
  if (options_.retune) environment_.engine.cache().forget_trials(key);
  std::vector<std::string> blamed;
  Seconds longest{0};
  for (int unexplained = 0;;) {
    if (!child_) {
      child_ = std::make_unique<Child>(find_program(options_), "worker");
      child_->channel().send(case_text(settings_of(environment_)));
    }
    child_->channel().send(case_text(request));
    Attempt attempt{key, item.problem->search_policy().budget_seconds > 0, longest};
    try {
      follow(attempt, deadline, tick);
    } catch (...) {
      // A rejected candidate is tried again by the next search; one left as started would have used up a try.
      stop(attempt, cache::Trial::Status::rejected, "the search was interrupted");
      throw;
    }
    if (!attempt.result) {
      longest = attempt.longest;
      stop(attempt, cache::Trial::Status::failed, attempt.loss);
      log::write(log::Level::info, fmt::format("case {}: lost a worker: {}", item.id, attempt.loss));
      // The same candidate three times means that its verdict was not kept, and more tries would never end.
      const bool explained =
          !attempt.candidate.empty() && std::count(blamed.begin(), blamed.end(), attempt.candidate) < 2;
      blamed.push_back(attempt.candidate);
      if (explained || ++unexplained < kUnexplainedLosses) continue;
      attempt.result = {.status = Search::Status::failed, .detail = attempt.loss};
    }
    attempt.result->id = item.id;
    attempt.result->trials = public_trials(environment_.engine.cache().trials(key));
    return *attempt.result;
  }
}

void Worker::follow(Attempt& attempt, Clock::time_point deadline,
                    const std::function<void(const std::string&)>& tick) {
  std::string step = "making inputs";
  Seconds patience = kLongestStep;
  for (Clock::time_point heard = Clock::now();; tick(step)) {
    const std::optional<std::string> line = child_->channel().receive(kTick);
    if (!line) {
      if (child_->channel().closed()) {
        attempt.loss = fmt::format("the tuning process died ({})", child_->end());
        attempt.died = true;
      } else if (Clock::now() - heard > patience) {
        attempt.loss = fmt::format("it hung: no answer in {:g} s", patience.count());
      } else if (!attempt.budgeted && Clock::now() - kGrace > deadline) {
        stop(attempt, cache::Trial::Status::rejected, "the time ran out");
        attempt.result = {.status = Search::Status::out_of_time, .detail = "the time ran out"};
      } else {
        continue;
      }
      return;
    }
    const Json message = Json::parse(*line);
    if (message.value("passed", false) && !attempt.candidate.empty())
      attempt.longest = std::max<Seconds>(attempt.longest, Clock::now() - heard);
    heard = Clock::now();
    compiles_ += message.value("compiles", 0);
    if (message.contains("error")) {
      attempt.loss = message["error"];
      if (message["kind"] == ErrorKind::cuda) return;
      throw Error(message["kind"], attempt.loss);
    }
    if (message.contains("status")) {
      attempt.result = {"",
                        message["status"],
                        message["config"],
                        message["time_us"],
                        message["default_us"],
                        message["detail"]};
      attempt.result->provisional = message["provisional"];
      return;
    }
    step = message["step"];
    attempt.candidate = message["candidate"];
    patience = !attempt.candidate.empty() ? Seconds(options_.candidate_seconds)
               : message["on_gpu"]        ? 4 * Seconds(options_.candidate_seconds)
                                          : kLongestStep;
    if (attempt.budgeted && !attempt.candidate.empty() && attempt.longest > Seconds(0))
      patience = std::min(patience, std::max(kLeastPatience, kPatienceFactor * attempt.longest));
  }
}

void Worker::stop(const Attempt& attempt, cache::Trial::Status verdict, const std::string& why) {
  if (!child_) return;
  // The process may have gone on to other candidates since the last step that was read.
  child_->end();
  std::string candidate = attempt.candidate;
  while (const std::optional<std::string> line = child_->channel().receive(std::chrono::milliseconds(0))) {
    candidate = Json::parse(*line).value("candidate", candidate);
  }
  child_.reset();
  for (cache::Trial& trial : environment_.engine.cache().trials(attempt.key)) {
    if (trial.config != candidate || trial.status != cache::Trial::Status::started) continue;
    // Left as started, it is tried once more.
    if (attempt.died && trial.detail != tuner::kSecondTry) continue;
    trial.status = verdict;
    trial.detail = why;
    environment_.engine.cache().store_trial(attempt.key, trial);
  }
}

}  // namespace hotforge::deploy

int hotforge::detail::run_worker() {
  // A hung kernel must not outlive the parent.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Being in a process group of its own, this process would otherwise stop at a warning on some terminals.
  std::signal(SIGTTOU, SIG_IGN);
  deploy::Channel parent(STDIN_FILENO);
  try {
    const auto first = deploy::next_message(parent);
    if (first && first->contains("local_gpu")) {
      parent.send(workload::case_text(deploy::local_gpu_reply(first->at("local_gpu"))));
    } else if (first) {
      deploy::serve(parent, *first);
    }
    return 0;
  } catch (const Error& error) {
    parent.send(workload::case_text({{"error", error.what()}, {"kind", error.kind()}}));
    return 1;
  }
}
