// Declaring an operation. docs/extending.md has a complete example.
#pragma once

#include <algorithm>

#include "base/error.h"
#include "framework/field.h"
#include "framework/operation.h"
#include "framework/selector.h"
#include "framework/test_data.h"

namespace hotforge {

/// A size that chooses the config without being compiled in.
struct Axis {
  /// Caches find tunings by these names and their order, so neither may change.
  std::string_view name;
  Scalar member;
  bool omit_zero = false;
};

inline constexpr bool kOmitZero = true;

/// `P`, the problem, is all that the host knows about a call, without pointers. It has
///  - `variant`: a struct of what is compiled in, with operator==;
///  - `sizes`: a struct of its sizes, rounded up to their bucket's so that a default config depends on that
///  alone;
///  - a scenario: other members, which only shape test inputs;
///  - the type `Args`, the public argument struct;
///  - the type `Call`, checked arguments, with their `variant`, exact `sizes`, and `empty` if there is no
///  work.
template <class P>
struct Declaration {
  using Args = P::Args;
  using Call = P::Call;
  using Families = std::vector<const Family<P>*>;

  std::string_view name;
  Interface interface;
  /// Every member of the variant.
  std::vector<Field> variant;
  std::vector<Field> scenario;
  std::vector<Axis> axes;
  Limits limits;
  /// Fastest first.
  Families families;

  /// Refuses bad dtypes and shapes. Each launch calls it, so it allocates nothing.
  Call (*check)(const Args&);
  /// Gives the call's scenario.
  P (*problem)(const Call&);
  /// The exact sizes of a scenario, if there are axes.
  decltype(P::sizes) (*sizes)(const P&) = nullptr;
  Work (*work)(const P&);
  /// Fills in the arguments, which have only the variant's flags, and says what a launch must write.
  void (*test_inputs)(const P&, Args, TestData&);

  // The rest are optional. The first four do what the tables of fields cannot, after them.
  void (*read)(CaseReader&, P&) = nullptr;
  void (*write)(const P&, Json&) = nullptr;
  std::string (*text)(const P&) = nullptr;
  void (*traits)(const P&, SourceWriter&) = nullptr;
  /// Changes the families, or their order, for a problem.
  void (*reorder)(const P&, Families&) = nullptr;
  /// For Selection::warning.
  std::string (*warning)(const P&, const Config& pins, const Selection&) = nullptr;
  /// Adds the calls that serving a model makes.
  void (*model)(ModelCases&) = nullptr;
  /// For `hotforge selftest`: a JSON object of small, uneven workload cases by id, which reach every family.
  std::string_view samples = "{}";
};

/// The Operation that follows from a declaration.
template <class P>
class Declared final : public Operation {
 public:
  using Args = P::Args;
  using Call = P::Call;

  explicit Declared(Declaration<P> declaration)
      : Operation(declaration.name, std::move(declaration.interface), std::move(declaration.limits)),
        d_(std::move(declaration)) {
    if (d_.variant.size() + d_.axes.size() > Signature().size())
      refuse("{} has too many fields and axes", name);
    for (const Argument& each : interface.arguments) each.member.expect_in<Args>(each.name);
    for (const Field& field : d_.scenario) field.member.template expect_in<P>(field.key);
    for (const Axis& axis : d_.axes) axis.member.template expect_in<decltype(P::sizes)>(axis.name);
    for (const Field& field : d_.variant) {
      field.member.template expect_in<decltype(P::variant)>(field.key);
      const auto argument = std::ranges::find(interface.arguments, field.key, &Argument::name);
      if (argument != interface.arguments.end() && argument->template is<bool>())
        flags_.push_back({argument->member, field.member});
    }
  }

  /// Refuses bad arguments.
  [[nodiscard]] Call check(const Args& args) const {
    Call call = d_.check(args);
    check_strides(&args);
    for (const Flag& flag : flags_) flag.field.set(&call.variant, flag.argument.template of<bool>(&args));
    return call;
  }

  [[nodiscard]] P problem_of(const Args& args) const {
    const Call call = check(args);
    P problem = d_.problem(call);
    problem.variant = call.variant;
    return with_sizes(std::move(problem));
  }

  /// Sets the sizes from the scenario.
  [[nodiscard]] P with_sizes(P problem) const {
    if (d_.sizes) problem.sizes = d_.sizes(problem);
    for (const Axis& axis : d_.axes)
      axis.member.set(&problem.sizes, Bucket::round(axis.member.get(&problem.sizes)));
    return problem;
  }

  [[nodiscard]] std::string variant_of(const P& problem) const {
    return text_of(d_.variant, &problem.variant) + (d_.text ? d_.text(problem) : "");
  }

  [[nodiscard]] Declaration<P>::Families families_for(const P& problem) const {
    auto families = d_.families;
    if (d_.reorder) d_.reorder(problem, families);
    return families;
  }

  /// Adds the family's kernel to a program.
  void write_kernel(const Family<P>& family, const P& problem, const Gpu& gpu, const Config& config,
                    SourceWriter& writer) const {
    if (!family.kernel.header.empty()) {
      writer.kernel(family.kernel);
      write_traits(d_.variant, &problem.variant, writer);
      if (d_.traits) d_.traits(problem, writer);
      if (!family.settings.empty())
        writer.constant("Settings", "kSettings", initializer_of(family.settings, config));
    }
    if (family.source) family.source(problem, gpu, config, writer);
  }

  [[nodiscard]] jit::Source source_of(const Family<P>& family, const P& problem, const Gpu& gpu,
                                      const Config& config) const {
    SourceWriter writer;
    write_kernel(family, problem, gpu, config, writer);
    return writer.finish();
  }

  /// For test inputs: runs a family that has no settings or workspace, to get the reference answer.
  void run_reference(const Family<P>& family, const Args& args, const TestSetup& setup) const {
    const P problem = problem_of(args);
    const Launch<Call> launch =
        family.load(problem, setup.gpu, {}, setup.load(source_of(family, problem, setup.gpu, {})));
    if (const Call call = check(args); !call.empty) launch.run(call, setup.stream, nullptr);
  }

  [[nodiscard]] Signature signature(const void* args) const override {
    const Call call = check(*static_cast<const Args*>(args));
    Signature signature{};
    std::int64_t* next = signature.data();
    for (const Field& field : d_.variant) *next++ = field.member.get(&call.variant);
    for (const Axis& axis : d_.axes) *next++ = Bucket::round(axis.member.get(&call.sizes));
    return signature;
  }

  [[nodiscard]] std::shared_ptr<const Problem> problem(const void* args) const override {
    return std::make_shared<DeclaredProblem>(*this, problem_of(*static_cast<const Args*>(args)));
  }

  [[nodiscard]] std::shared_ptr<const Problem> read_case(CaseReader& reader) const override {
    P problem;
    read_fields(d_.variant, reader, &problem.variant);
    read_fields(d_.scenario, reader, &problem);
    if (d_.read) d_.read(reader, problem);
    return erased(std::move(problem));
  }

  void add_cases(ModelCases& cases) const override {
    if (d_.model) d_.model(cases);
  }
  [[nodiscard]] std::string_view samples() const override { return d_.samples; }

  /// The problem as the runtime sees it, and back.
  [[nodiscard]] std::shared_ptr<const Problem> erased(P problem) const {
    return std::make_shared<DeclaredProblem>(*this, with_sizes(std::move(problem)));
  }
  [[nodiscard]] const P& typed(const Problem& problem) const {
    return dynamic_cast<const DeclaredProblem&>(problem).p;
  }

 private:
  class DeclaredProblem;
  class DeclaredLauncher;

  /// A flag of the variant that is also an argument.
  struct Flag {
    Member argument;
    Scalar field;
  };

  Declaration<P> d_;
  std::vector<Flag> flags_;
};

/// Registers an operation. Use it to initialise a constant at namespace scope.
template <class P>
const Declared<P>& declare(Declaration<P> declaration) {
  auto& make = declaration.interface.shorthands.make;
  if (!make) make = [] { return std::shared_ptr<void>(std::make_shared<typename P::Args>()); };
  const auto* const operation = new Declared<P>(std::move(declaration));
  register_operation(operation);
  return *operation;
}

template <class P>
class Declared<P>::DeclaredLauncher final : public Launcher {
 public:
  DeclaredLauncher(const Declared& op, P problem, Launch<Call> launch)
      : op_(op), problem_(std::move(problem)), launch_(std::move(launch)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return launch_.workspace_bytes; }

  void launch(const void* erased, Stream stream, std::byte* workspace) const override {
    const Args& args = *static_cast<const Args*>(erased);
    const Call call = op_.check(args);
    if (call.variant != problem_.variant && !serves(op_.d_.variant, &problem_.variant, &call.variant)) {
      refuse("the arguments are \"{}\" but the plan is for \"{}\"; prepare another plan",
             op_.variant_of(op_.problem_of(args)), op_.variant_of(problem_));
    }
    op_.check_overlap(erased);
    if (!call.empty) launch_.run(call, stream, workspace);
  }

 private:
  const Declared& op_;
  P problem_;
  Launch<Call> launch_;
};

template <class P>
class Declared<P>::DeclaredProblem final : public Problem {
 public:
  DeclaredProblem(const Declared& op, P problem) : p(std::move(problem)), op_(op), d_(op.d_) {}

  [[nodiscard]] const Operation& operation() const override { return op_; }
  [[nodiscard]] std::string variant() const override { return op_.variant_of(p); }
  [[nodiscard]] Work work() const override { return d_.work(p); }

  [[nodiscard]] Bucket bucket() const override {
    Bucket bucket;
    for (const Axis& axis : d_.axes) {
      if (const std::int64_t size = axis.member.get(&p.sizes); size != 0 || !axis.omit_zero)
        bucket.add(axis.name, size);
    }
    return bucket;
  }

  void write_case(Json& object) const override {
    write_fields(d_.variant, &p.variant, object);
    write_fields(d_.scenario, &p, object);
    if (d_.write) d_.write(p, object);
  }

  [[nodiscard]] std::vector<std::string_view> families() const override {
    std::vector<std::string_view> names;
    for (const Family<P>* family : op_.families_for(p)) names.push_back(family->name);
    return names;
  }

  [[nodiscard]] Selection select(const Gpu& gpu, const Config& pins) const override {
    Selector selector(gpu, pins);
    for (const Family<P>* family : op_.families_for(p)) selector.offer(*family, p);
    Selection selection = selector.finish(variant());
    if (d_.warning) selection.warning = d_.warning(p, pins, selection);
    return selection;
  }

  [[nodiscard]] jit::Source source(const Gpu& gpu, const Config& config) const override {
    return op_.source_of(family_of(config), p, gpu, config);
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Gpu& gpu, const Config& config,
                                                   const driver::Module& module) const override {
    return std::make_unique<DeclaredLauncher>(op_, p, family_of(config).load(p, gpu, config, module));
  }

  [[nodiscard]] std::unique_ptr<TestInputs> test_inputs(const TestSetup& setup) const override {
    Args args;
    for (const Flag& flag : op_.flags_) flag.argument.store(&args, flag.field.get(&p.variant) != 0);
    auto data = std::make_unique<TestData>(setup);
    d_.test_inputs(p, std::move(args), *data);
    return data;
  }

  const P p;

 private:
  [[nodiscard]] const Family<P>& family_of(const Config& config) const {
    for (const Family<P>* family : op_.families_for(p)) {
      if (family->name == config.word("family")) return *family;
    }
    refuse("config \"{}\" names no known family", config.text());
  }

  const Declared& op_;
  const Declaration<P>& d_;
};

}  // namespace hotforge
