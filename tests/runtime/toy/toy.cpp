#include "tests/runtime/toy/toy.h"

#include "base/error.h"
#include "driver/buffer.h"
#include "framework/selector.h"
#include "runtime/call.h"

namespace hotforge::testing {
namespace {

const Operation& toy_operation();

class ToyLauncher final : public Launcher {
 public:
  ToyLauncher(driver::Kernel kernel, std::size_t bytes) : kernel_(kernel), bytes_(bytes) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return kCounterBytes + bytes_; }

  void launch(const void* args, Stream stream, std::byte* workspace) const override {
    const ToyParams params{workspace, static_cast<const ToyArgs*>(args)->size};
    if (params.size > 0) kernel_.launch({}, stream, &params);
  }

 private:
  driver::Kernel kernel_;
  std::size_t bytes_;
};

class ToyInputs final : public TestInputs {
 public:
  explicit ToyInputs(const TestSetup& setup) : stream_(setup.stream), inputs_(setup.rotate_bytes) {}

  [[nodiscard]] int copies() const override { return 2; }

  void launch(const Launcher& launcher, int /*copy*/, std::byte* workspace) const override {
    const ToyArgs args;
    launcher.launch(&args, stream_, workspace);
  }

  [[nodiscard]] Verdict check(const Launcher& launcher, std::byte* workspace) const override {
    driver::fill(guard_.data(), 1, 1, stream_);
    launch(launcher, 0, workspace);
    char guard = 0;
    driver::download(&guard, guard_.data(), 1, stream_);
    return guard == 1 ? Verdict{true} : Verdict{false, 2, "the guard was written"};
  }

 private:
  Stream stream_;
  driver::Buffer inputs_;
  driver::Buffer guard_{1};
};

struct Tiles {
  using Call = ToyArgs;

  int first;
};

class ToyProblem final : public Problem {
 public:
  explicit ToyProblem(const ToyArgs& args) : variant_(args.variant), size_(Bucket::round(args.size)) {}

  [[nodiscard]] const Operation& operation() const override { return toy_operation(); }
  [[nodiscard]] std::string variant() const override { return fmt::format("variant={}", variant_); }
  [[nodiscard]] Bucket bucket() const override { return Bucket().add("size", size_); }
  [[nodiscard]] Work work() const override { return {.bytes = static_cast<double>(size_)}; }
  void write_case(nlohmann::ordered_json& /*object*/) const override {}

  [[nodiscard]] Selection select(const Gpu& gpu, const Config& pins) const override {
    static const Setting kSettings[] = {{"tile", &Tiles::first, {1, 9}, "1"}};
    const Family<Tiles> family{.name = "toy",
                               .settings = kSettings,
                               .candidates = [](const Tiles& tiles, const Gpu&, const Config&) {
                                 std::vector<Config> configs;
                                 for (int tile = tiles.first; tile <= 4; ++tile)
                                   configs.push_back(Config("wide=0").set("tile", tile));
                                 return configs;
                               }};
    Selector selector(gpu, pins);
    selector.offer(family, {size_ < kLargeToy ? 1 : 3});
    return selector.finish(variant());
  }

  [[nodiscard]] jit::Source source(const Gpu& /*gpu*/, const Config& config) const override {
    const int tile = config.number("tile");
    return {fmt::format("toy_{}", tile),
            fmt::format("#include \"templates/common/portable.cuh\"\n"
                        "struct Params {{ int* workspace; int size; }};\n"
                        "static_assert({0} != 9);\n"
                        "extern \"C\" __global__ void toy_{0}(Params p) {{ p.workspace[{1}] = {2}; }}\n",
                        tile, config.number("wide"), variant_)};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Gpu& gpu, const Config& config,
                                                   const driver::Module& module) const override {
    return std::make_unique<ToyLauncher>(module.kernel(source(gpu, config).name.c_str()), size_);
  }

  [[nodiscard]] std::unique_ptr<TestInputs> test_inputs(const TestSetup& setup) const override {
    return std::make_unique<ToyInputs>(setup);
  }

 private:
  int variant_;
  std::int64_t size_;
};

// It is not registered, and is not declared, as declared operations' test inputs need real kernels.
class ToyOperation final : public Operation {
 public:
  ToyOperation() : Operation("toy", {.arguments = {{"a", &ToyArgs::a}, {"b", &ToyArgs::b}}}, {}) {}

  [[nodiscard]] Signature signature(const void* args) const override {
    const auto& toy = *static_cast<const ToyArgs*>(args);
    return {toy.variant, Bucket::round(toy.size)};
  }
  [[nodiscard]] std::shared_ptr<const Problem> problem(const void* args) const override {
    return toy_problem(*static_cast<const ToyArgs*>(args));
  }
  [[nodiscard]] std::shared_ptr<const Problem> read_case(CaseReader& /*reader*/) const override {
    return toy_problem({});
  }
};

const Operation& toy_operation() {
  static const auto* const operation = new ToyOperation;
  return *operation;
}

}  // namespace

void toy(const ToyArgs& args, Stream stream, const CallOptions& options) {
  detail::call(toy_operation(), &args, stream, options);
}

PlanFor<ToyArgs> prepare(const ToyArgs& args, const CallOptions& options) {
  return PlanFor<ToyArgs>(detail::prepare(toy_operation(), &args, options));
}

std::shared_ptr<const Problem> toy_problem(const ToyArgs& args) { return std::make_shared<ToyProblem>(args); }

}  // namespace hotforge::testing
