#include "templates/attention/merge.h"

#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/overlap.h"
#include "base/tensor.h"
#include "templates/attention/call.h"
#include "templates/attention/merge.cuh"
#include "templates/family.h"
#include "templates/rig/rig.h"
#include "templates/source_writer.h"

namespace hotforge::attention {
namespace {

// Refuses bad arguments.
MergeParams check_merge(const MergeArgs& args) {
  const auto& s = args.a.shape;
  const bool ragged = args.a.rank == 3;
  if (!ragged) expect("a", args.a, kFloats, {kAnySize, kAnySize, kAnySize, kAnySize}, "[B, S, H, Dv]");
  const auto values = [&](std::string_view name, const Tensor& tensor, std::initializer_list<DType> dtypes) {
    ragged ? expect(name, tensor, dtypes, {s[0], s[1], s[2]}, "[total, H, Dv]")
           : expect(name, tensor, dtypes, {s[0], s[1], s[2], s[3]}, "[B, S, H, Dv]");
    expect_rows(name, tensor);
    return strided(tensor);
  };
  const auto lse = [&](std::string_view name, const Tensor& tensor) {
    ragged ? expect(name, tensor, {DType::f32}, {s[1], s[0]}, "[H, total]")
           : expect(name, tensor, {DType::f32}, {s[0], s[2], s[1]}, "[B, H, S]");
    return strided_lse(tensor);
  };
  MergeParams params{values("a", args.a, kFloats),
                     lse("a_lse", args.a_lse),
                     values("b", args.b, {args.a.dtype}),
                     lse("b_lse", args.b_lse),
                     values("out", args.out, {args.a.dtype}),
                     args.out_lse ? lse("out_lse", args.out_lse) : Strided{}};
  expect_distinct("out", args.out);
  expect_distinct("out_lse", args.out_lse);
  const std::int64_t* const last = s.data() + args.a.rank - 3;
  if (last[2] > kMaxDepth || elements(args.a_lse) > kMaxRows) {
    refuse("a is {}; the limits are depth {} and {} rows over all heads", hotforge::describe(args.a),
           kMaxDepth, kMaxRows);
  }
  params.batch = ragged ? 1 : static_cast<int>(s[0]);
  params.rows = static_cast<int>(last[0]);
  params.heads = static_cast<int>(last[1]);
  params.depth = static_cast<int>(last[2]);
  return params;
}

void check_overlap(const MergeArgs& args) {
  const Written out("out", args.out);
  const Written lse("out_lse", args.out_lse);
  out.expect_apart("out_lse", args.out_lse);
  for (const auto& [name, values] : {std::pair{"a", &args.a}, {"b", &args.b}}) {
    out.expect_apart_or_same(name, *values);
    lse.expect_apart(name, *values);
  }
  for (const auto& [name, input] : {std::pair{"a_lse", &args.a_lse}, {"b_lse", &args.b_lse}}) {
    out.expect_apart(name, *input);
    lse.expect_apart_or_same(name, *input);
  }
}

class MergeLauncher final : public LauncherFor<MergeArgs> {
 public:
  MergeLauncher(DType dtype, const Gpu& gpu, const driver::Module& module)
      : dtype_(dtype), programmatic_(gpu.arch >= 90), kernel_(module.kernel("attention_merge")) {}

  void launch(const MergeArgs& args, Stream stream, std::byte* /*workspace*/) const override {
    const MergeParams params = check_merge(args);
    if (args.a.dtype != dtype_) {
      refuse("a is {} but the plan is for {}; prepare another plan", to_string(args.a.dtype),
             to_string(dtype_));
    }
    check_overlap(args);
    const auto blocks =
        static_cast<unsigned>(ceil_div<std::int64_t>(elements(args.a_lse), kMergeThreads / 32));
    if (blocks > 0) kernel_.launch({{blocks, 1, 1}, kMergeThreads, 1, programmatic_}, stream, &params);
  }

 private:
  DType dtype_;
  bool programmatic_;
  driver::Kernel kernel_;
};

struct MergeShape {
  DType dtype;
  int rows;
  int heads;
  int depth;
};

// The reference is computed on the host.
class MergeExercise final : public Exercise {
 public:
  MergeExercise(const MergeShape& s, const ExerciseSetup& setup, std::size_t bytes)
      : rig_(setup), stream_(setup.stream) {
    const std::vector<std::int64_t> values{s.rows, s.heads, s.depth};
    const std::vector<std::int64_t> lse{s.heads, s.rows};
    for (int i = 0; i < setup.copies_for(bytes); ++i) {
      sets_.push_back({rig_.random(s.dtype, values), rig_.random(DType::f32, lse),
                       rig_.random(s.dtype, values), rig_.random(DType::f32, lse),
                       rig_.output(s.dtype, values), rig_.output(DType::f32, lse)});
    }
    std::vector<float> a = rig_.download(sets_[0].a);
    std::vector<float> a_lse = rig_.download(sets_[0].a_lse);
    const std::vector<float> b = rig_.download(sets_[0].b);
    const std::vector<float> b_lse = rig_.download(sets_[0].b_lse);
    for (std::size_t i = 0; i < a_lse.size(); ++i) {
      const double total = std::exp(double{a_lse[i]}) + std::exp(double{b_lse[i]});
      const double share = std::exp(double{a_lse[i]}) / total;
      const std::size_t first = (i % s.rows * s.heads + i / s.rows) * s.depth;
      for (std::size_t j = first; j < first + s.depth; ++j)
        a[j] = static_cast<float>(share * a[j] + (1 - share) * b[j]);
      a_lse[i] = static_cast<float>(std::log(total));
    }
    expected_ = rig_.floats(a, values);
    expected_lse_ = rig_.floats(a_lse, lse);
  }

  [[nodiscard]] int copies() const override { return static_cast<int>(sets_.size()); }

  void launch(const Launcher& launcher, int copy, std::byte* workspace) const override {
    static_cast<const MergeLauncher&>(launcher).launch(sets_[copy], stream_, workspace);
  }

  [[nodiscard]] Verdict check(const Launcher& launcher, std::byte* workspace) const override {
    const MergeArgs& args = sets_[0];
    rig_.poison(args.out);
    rig_.poison(args.out_lse);
    launch(launcher, 0, workspace);
    return worse(rig_.compare("out", args.out, expected_, {unit_roundoff(args.out.dtype), 0, 1e-5F}),
                 rig_.compare("out_lse", args.out_lse, expected_lse_, {0, 0, 1e-5F}));
  }

 private:
  Rig rig_;
  Stream stream_;
  std::vector<MergeArgs> sets_;
  Tensor expected_;
  Tensor expected_lse_;
};

// Only the dtype is compiled in, and there is one config, so one bucket serves all sizes.
class MergeProblem final : public Problem {
 public:
  explicit MergeProblem(const MergeShape& shape) : shape_(shape) {}

  [[nodiscard]] std::string_view op() const override { return "merge_attention"; }
  [[nodiscard]] std::string variant() const override { return std::string(to_string(shape_.dtype)); }
  [[nodiscard]] Bucket bucket() const override { return {}; }

  [[nodiscard]] Work work() const override {
    const double rows = static_cast<double>(shape_.rows) * shape_.heads;
    return {3 * rows * shape_.depth, 3 * rows * (shape_.depth * size_of(shape_.dtype) + 4)};
  }

  void write_case(nlohmann::ordered_json& object) const override {
    object["dtype"] = to_string(shape_.dtype);
    object["rows"] = shape_.rows;
    object["heads"] = shape_.heads;
    object["depth"] = shape_.depth;
  }

  [[nodiscard]] Selection select(const Gpu& /*gpu*/, const Config& pins) const override {
    Selector selector(pins);
    if (selector.wants("merge", false))
      selector.offer("merge", {Config()}, [](const Config&) { return std::string(); });
    return selector.finish(op());
  }

  [[nodiscard]] jit::Source source(const Gpu& /*gpu*/, const Config& /*config*/) const override {
    return SourceWriter("attention_merge", "hotforge::attention")
        .type("Element", shape_.dtype)
        .finish("templates/attention/merge_kernel.cuh");
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Gpu& gpu, const Config& /*config*/,
                                                   const driver::Module& module) const override {
    return std::make_unique<MergeLauncher>(shape_.dtype, gpu, module);
  }

  [[nodiscard]] std::unique_ptr<Exercise> exercise(const ExerciseSetup& setup) const override {
    return std::make_unique<MergeExercise>(shape_, setup, static_cast<std::size_t>(work().bytes));
  }

 private:
  MergeShape shape_;
};

}  // namespace

std::shared_ptr<const Problem> read_merge_case(CaseReader& reader) {
  const DType dtype = reader.dtype("dtype", kFloats, DType::bf16);
  const int heads = reader.integer("heads", 1, kMaxRows);
  return std::make_shared<MergeProblem>(
      MergeShape{dtype, reader.integer("rows", 0, static_cast<int>(kMaxRows / heads)), heads,
                 reader.integer("depth", 1, kMaxDepth)});
}

}  // namespace hotforge::attention

namespace hotforge {

template <>
Signature Operation<MergeArgs>::signature(const MergeArgs& args) {
  attention::check_merge(args);
  return {std::int64_t(args.a.dtype)};
}

template <>
std::shared_ptr<const Problem> Operation<MergeArgs>::problem(const MergeArgs& args) {
  const attention::MergeParams p = attention::check_merge(args);
  return std::make_shared<attention::MergeProblem>(
      attention::MergeShape{args.a.dtype, p.batch * p.rows, std::max(p.heads, 1), std::max(p.depth, 1)});
}

template <>
void Operation<MergeArgs>::visit_tensors(const MergeArgs& args, void* state, TensorVisitor visit) {
  visit(state, "a", args.a);
  visit(state, "a_lse", args.a_lse);
  visit(state, "b", args.b);
  visit(state, "b_lse", args.b_lse);
  visit(state, "out", args.out);
  if (args.out_lse) visit(state, "out_lse", args.out_lse);
}

}  // namespace hotforge
