// The `hotforge` program's arguments.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cstring>
#include <regex>
#include <sstream>

#include "commands.h"
#include "output.h"

namespace hotforge::cli {
namespace {

using Command = int (*)(const Request&);

constexpr const char* kServing = "How the model is served";
constexpr const char* kSizes = "Sizes, for a config.json that lacks them";

// Counting from 1 works as well as counting from 0: either way, N processes take N different parts.
Shard read_shard(const std::string& text) {
  std::smatch parts;
  if (text.size() < 20 && std::regex_match(text, parts, std::regex("([0-9]{1,9})/([0-9]{1,9})"))) {
    const int index = std::stoi(parts[1]);
    const int count = std::stoi(parts[2]);
    if (count > 0 && index <= count) return {index % count, count};
  }
  throw CLI::ValidationError(
      fmt::format("--shard is \"{}\"; write I/N with I from 0 to N-1, such as 0/8", text));
}

// A number, times its unit if it has one.
double read_amount(std::string_view flag, const std::string& text, const std::map<std::string, double>& units,
                   std::string_view examples) {
  try {
    std::string number = text;
    CLI::AsNumberWithUnit{units}(number);
    if (const double amount = std::strtod(number.c_str(), nullptr); amount > 0 && amount < 1e18)
      return amount;
  } catch (const CLI::ValidationError&) {
    // Its message does not name the option.
  }
  throw CLI::ValidationError(
      fmt::format("{} is \"{}\"; write a positive amount, such as {}", flag, text, examples));
}

class Parser {
 public:
  Parser()
      : app_("Compiles, tunes, inspects and ships GPU kernels for language-model inference.", "hotforge") {
    app_.set_version_flag("--version", "hotforge " HOTFORGE_VERSION);
    app_.require_subcommand(0, 1);
    add_common(app_);
    add(app_, "info", "Show the driver, NVRTC, GPUs, cache files, and what is missing", show_info);
    add_input(
        add(app_, "workload", "Print a model's config.json, or its folder, as a workload", show_workload));
    add_prewarm();
    add_work(add(app_, "bench", "Run each case, check it against the reference, and time it", run_bench));
    add_inspect();
    add_selftest();
    add_cache();
    add(app_, "worker", "", [](const Request&) { return detail::run_worker(); }).group("");
  }

  int run(int argc, char** argv) {
    request_.runtime = RuntimeOptions::from_environment();
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      std::ostringstream text;
      const bool asked_for_help = app_.exit(error, text, text) == 0;
      print_to(asked_for_help ? stdout : stderr, "{}", text.str());
      return asked_for_help ? 0 : kBadInput;
    }
    if (command_ == nullptr) {
      print_to(stderr, "{}", app_.help());
      return kBadInput;
    }
    if (!shipped_.empty()) request_.runtime.shipped = shipped_;
    request_.deployment.pins = Config(fmt::format("{}", fmt::join(pins_, " ")));
    if (command_ == run_prewarm) request_.prewarm.shard = shard_ ? *shard_ : Shard::from_environment();
    Runtime runtime(request_.runtime);
    request_.deployment.runtime = &runtime;
    return command_(request_);
  }

 private:
  CLI::App& add(CLI::App& parent, const std::string& name, const std::string& help, Command command) {
    CLI::App& app = *parent.add_subcommand(name, help);
    app.callback([this, command] { command_ = command; });
    add_common(app);
    return app;
  }

  static void add_repeated(CLI::App& app, const std::string& name, const std::string& type,
                           std::vector<std::string>& values, const std::string& help) {
    const auto append = [&values](const std::vector<std::string>& more) {
      values.insert(values.end(), more.begin(), more.end());
    };
    app.add_option_function<std::vector<std::string>>(name, append, help + "; repeatable")
        ->allow_extra_args(false)
        ->type_name(type);
  }

  void add_common(CLI::App& app) {
    app.add_option("--cache", request_.runtime.cache, "The writable cache (HOTFORGE_CACHE)")
        ->type_name("FILE");
    add_repeated(app, "--shipped", "FILE", shipped_, "A read-only cache (HOTFORGE_SHIPPED)");
    app.add_flag("--json", request_.json, "Print one JSON object");
  }

  void add_cases(CLI::App& app) {
    add_repeated(app, "--case", "ID", request_.cases, "Only the cases whose id starts so");
  }

  void add_device(CLI::App& app) {
    app.add_option("--device", request_.deployment.device,
                   "The local GPU; by default the launcher's local rank, or 0");
  }

  static void add_duration(CLI::App& app, const std::string& flag, double& seconds, const std::string& help) {
    const auto read = [flag, &seconds](const std::string& text) {
      seconds = read_amount(flag, text, {{"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}},
                            "90s, 10m or 1h");
    };
    app.add_option_function<std::string>(flag, read, help)->type_name("TIME");
  }

  void add_hang_limit(CLI::App& app) {
    add_duration(app, "--hang-after", request_.prewarm.candidate_seconds,
                 "Give up on a kernel that takes this long; 30s by default");
  }

  void add_input(CLI::App& app, const std::string& name = "INPUT") {
    app.add_option(name, request_.input, "A workload, a model's config.json, or its folder")
        ->required(name[0] != '-')
        ->type_name(name[0] == '-' ? "INPUT" : "");
    add_cases(app);

    ModelOptions& model = request_.model;
    const auto serving = [&](const std::string& flag, auto& value, const std::string& help) {
      return app.add_option(flag, value, help)->group(kServing);
    };
    const auto defaulted = [&](const std::string& flag, Defaulted& value, const std::string& help) {
      app.add_option_function<int>(
             flag, [&value](int given) { value = given; },
             fmt::format("{}; by default {}, or the engine's", help, int{value}))
          ->group(kServing);
    };
    serving("--engine", model.engine, "vllm or sglang: the calls as it makes them, and its defaults");
    serving("--tp", model.tp, "Tensor-parallel size")->capture_default_str();
    serving("--layout", model.layout, "Of the KV cache: paged, continuous, ragged or dense")
        ->capture_default_str();
    defaulted("--page", model.page, "Keys in a page");
    serving("--dtype", model.dtype, "bf16 or fp16; by default the file's");
    serving("--kv-dtype", model.kv_dtype,
            "Of the KV cache, such as e4m3; by default the same, or the engine's");
    defaulted("--max-batch", model.max_batch, "The most sequences in a call");
    defaulted("--max-tokens", model.max_tokens, "The most query tokens in a call");
    serving("--max-context", model.max_context, "The most keys in a sequence; by default the file's");
    serving("--draft", model.draft, "Speculative tokens in a decode step")->capture_default_str();
    const auto size = [&](const std::string& flag, int& value, const std::string& key) {
      app.add_option(flag, value, key)->group(kSizes);
    };
    size("--heads", model.heads, "num_attention_heads");
    size("--kv-heads", model.kv_heads, "num_key_value_heads");
    size("--depth", model.depth, "head_dim");
    size("--hidden", model.hidden, "hidden_size");
    size("--intermediate", model.intermediate, "intermediate_size");
    size("--window", model.window, "sliding_window");
  }

  CLI::App& add_work(CLI::App& app, const std::string& input = "INPUT") {
    add_input(app, input);
    app.add_option("--target", request_.deployment.target,
                   "A GPU that need not be here: a100, l40s, h100, h200, b200 or rtx5090")
        ->type_name("GPU");
    add_device(app);
    add_repeated(app, "--config", "NAME=VALUE", pins_, "Pin a config value, such as bn=64");
    return app;
  }

  void add_prewarm() {
    CLI::App& app = add_work(
        add(app_, "prewarm", "Compile a workload's kernels, and tune them if the GPU is here", run_prewarm));
    app.add_flag_callback(
        "--no-tune", [this] { request_.prewarm.tune = false; }, "Only compile");
    app.add_flag("--retune", request_.prewarm.retune,
                 "Search afresh, and check again the kernels found wrong");
    add_duration(app, "--budget", request_.prewarm.budget_seconds,
                 "Stop after this long, such as 10m; the next run resumes");
    add_hang_limit(app);
    app.add_option_function<std::string>(
           "--shard", [this](const std::string& text) { shard_ = read_shard(text); },
           "Do one of N parts; by default this rank's, under torchrun or Slurm")
        ->type_name("I/N");
  }

  void add_inspect() {
    static const std::map<std::string, Emit> kinds{{"source", Emit::source},
                                                   {"ptx", Emit::ptx},
                                                   {"sass", Emit::sass},
                                                   {"resources", Emit::resources},
                                                   {"trials", Emit::trials}};
    CLI::App& app = add_work(add(app_, "inspect", "Show the kernel that each case runs", run_inspect));
    app.add_option_function<std::string>(
           "--emit", [this](const std::string& kind) { request_.emit = kinds.at(kind); },
           "What to show; source by default")
        ->transform(CLI::IsMember(kinds, CLI::ignore_case));
    app.add_flag("--svg", request_.svg, "With --emit trials, draw the searches as one SVG image");
  }

  void add_selftest() {
    CLI::App& app =
        add(app_, "selftest", "Check every kernel family on this GPU, and print a report", run_selftest);
    add_cases(app);
    add_device(app);
    add_hang_limit(app);
  }

  void add_cache() {
    CLI::App& cache = *app_.add_subcommand("cache", "List, check, trim, join and ship cache files");
    cache.require_subcommand(0, 1);
    add_common(cache);
    const std::string others = "Files to take in place of the writable and shipped caches";
    add(cache, "list", "List tunings and kernels", cache_list).add_option("FILE", request_.files, others);
    add(cache, "verify", "Check structure and checksums", cache_verify)
        .add_option("FILE", request_.files, others);

    CLI::App& prune =
        add(cache, "prune", "Drop what no call uses from the writable cache, and repair and compact it",
            cache_prune);
    prune.add_flag_callback(
        "--keep-stale", [this] { request_.prune.stale = false; }, "Keep other releases' rows");
    const auto read_size = [this](const std::string& text) {
      const std::map<std::string, double> units{{"b", 1},        {"k", 1e3},     {"kb", 1e3}, {"m", 1e6},
                                                {"mb", 1e6},     {"g", 1e9},     {"gb", 1e9}, {"kib", 0x1p10},
                                                {"mib", 0x1p20}, {"gib", 0x1p30}};
      request_.prune.max_bytes =
          static_cast<std::int64_t>(read_amount("--max-size", text, units, "100MB or 1GiB"));
    };
    prune
        .add_option_function<std::string>("--max-size", read_size,
                                          "Then drop rows until the file fits, such as 100MB")
        ->type_name("SIZE");

    add_work(add(cache, "covers", "Succeed only if every case runs with no compile", cache_covers))
        .add_flag("--strict", request_.strict, "Also fail if the cases leave out some part of the model");
    CLI::App& ship =
        add(cache, "export", "Write one compact file to ship; with --for, only what that workload runs",
            cache_export);
    ship.add_option("OUT", request_.out, "The file to write")->required();
    ship.add_flag_callback(
        "--no-ptx", [this] { request_.ptx = false; }, "Leave out the PTX, which running does not need");
    ship.add_flag("--force", request_.force,
                  "Export even if that loses tunings at OUT, or a search found no right kernel");
    add_work(ship, "--for");
    // Without a workload, these would be ignored.
    for (CLI::Option* option : ship.get_options()) {
      const std::string name = option->get_name();
      if (name == "--case" || name == "--config" || option->get_group() == kServing ||
          option->get_group() == kSizes)
        option->needs("--for");
    }
    add(cache, "merge", "Add other caches to the writable one", cache_merge)
        .add_option("FILE", request_.files, "The caches to add")
        ->required();
  }

  CLI::App app_;
  Request request_;
  Command command_ = nullptr;
  std::vector<std::string> shipped_;
  std::vector<std::string> pins_;
  std::optional<Shard> shard_;
};

}  // namespace
}  // namespace hotforge::cli

int main(int argc, char** argv) {
  using namespace hotforge;
  try {
    const int status = cli::Parser().run(argc, argv);
    if (std::fflush(stdout) != 0)
      throw std::runtime_error(fmt::format("cannot write the output: {}", std::strerror(errno)));
    return status;
  } catch (const std::exception& error) {
    cli::print_to(stderr, "hotforge: error: {}\n", error.what());
    const auto* own = dynamic_cast<const Error*>(&error);
    return own != nullptr && own->kind() == ErrorKind::invalid_argument ? cli::kBadInput : cli::kFailure;
  }
}
