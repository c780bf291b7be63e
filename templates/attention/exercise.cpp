// Random inputs for an attention problem, checked against the naive kernel.
#include <algorithm>
#include <numeric>
#include <random>

#include "base/tensor.h"
#include "templates/attention/problem.h"
#include "templates/functor_case.h"
#include "templates/rig/rig.h"

namespace hotforge::attention {
namespace {

using Shape = std::vector<std::int64_t>;

Shape joined(Shape shape, const Shape& rest) {
  shape.insert(shape.end(), rest.begin(), rest.end());
  return shape;
}

Shape shape_of(const Tensor& tensor) { return {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}; }

std::vector<int> offsets_of(const std::vector<int>& lengths) {
  std::vector<int> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

std::vector<int> shuffled(std::size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 0);
  std::shuffle(values.begin(), values.end(), std::mt19937(count));
  return values;
}

class AttentionExercise final : public Exercise {
 public:
  AttentionExercise(const AttentionProblem& problem, const ExerciseSetup& setup)
      : rig_(setup), stream_(setup.stream), variant_(problem.compiled()) {
    const AttentionArgs first = make_arguments(problem);
    // Under a window, a call reads only a little of what each copy takes.
    const std::size_t held = (elements(first.k) + elements(first.v)) * size_of(first.k.dtype);
    sets_.assign(std::min(setup.copies_for(static_cast<std::size_t>(problem.work().bytes)),
                          setup.copies_for(held / 8)),
                 first);
    for (std::size_t i = 1; i < sets_.size(); ++i) {
      for (Tensor* tensor : {&sets_[i].q, &sets_[i].k, &sets_[i].v, &sets_[i].out})
        *tensor = rig_.clone(*tensor);
    }

    Variant exact = variant_;
    exact.out_dtype = DType::f32;
    const AttentionProblem reference(exact, problem.mask(), problem.scenario());
    expected_ = first;
    expected_.out = rig_.output(DType::f32, shape_of(first.out));
    if (first.lse) expected_.lse = rig_.output(DType::f32, shape_of(first.lse));
    const driver::Module& module = setup.load(kNaiveFamily.source(reference, setup.gpu, {}));
    run(*kNaiveFamily.launcher(reference, setup.gpu, {}, module), expected_, nullptr);
  }

  [[nodiscard]] int copies() const override { return static_cast<int>(sets_.size()); }

  void launch(const Launcher& launcher, int copy, std::byte* workspace) const override {
    run(launcher, sets_[copy], workspace);
  }

  [[nodiscard]] Verdict check(const Launcher& launcher, std::byte* workspace) const override {
    const AttentionArgs& args = sets_[0];
    rig_.poison(args.out);
    if (args.lse) rig_.poison(args.lse);
    run(launcher, args, workspace);
    // Rounding the weights moves a value by a share of its row's size. A short row says little about that
    // size.
    const float weights =
        std::max(unit_roundoff(variant_.dtype), 0x1p-16F) * (variant_.softcap ? 2.0F : 1.0F);
    const float floor = variant_.value_depth < 32 ? 1.0F : 0.05F;
    const Verdict verdict = rig_.compare("out", args.out, expected_.out,
                                         {unit_roundoff(variant_.out_dtype), 2 * weights, floor * weights});
    return args.lse ? worse(verdict, rig_.compare("lse", args.lse, expected_.lse, {1e-5F, 0, 2e-3F}))
                    : verdict;
  }

 private:
  void run(const Launcher& launcher, const AttentionArgs& args, std::byte* workspace) const {
    static_cast<const AttentionLauncher&>(launcher).launch(args, stream_, workspace);
  }

  AttentionArgs make_arguments(const AttentionProblem& problem) {
    const Scenario& scenario = problem.scenario();
    const Sizes sizes = sizes_of(scenario.batch);
    std::vector<int> queries;
    std::vector<int> keys;
    for (const BatchGroup& group : scenario.batch) {
      queries.insert(queries.end(), group.count, group.queries);
      keys.insert(keys.end(), group.count, group.keys);
    }

    AttentionArgs args;
    Shape rows{sizes.batch, sizes.queries};
    Shape lse{sizes.batch, variant_.heads, sizes.queries};
    const bool even = sizes.total_queries == sizes.batch * sizes.queries;
    if (scenario.operand == Operand::ragged || (scenario.operand != Operand::dense && !even)) {
      args.q_offsets = rig_.integers(offsets_of(queries));
      rows = {sizes.total_queries};
      lse = {variant_.heads, sizes.total_queries};
    } else if (!even) {
      args.q_lengths = rig_.integers(queries);
    }
    args.q = rig_.random(variant_.dtype, joined(rows, {variant_.heads, variant_.depth}));
    args.out = rig_.output(variant_.out_dtype, joined(rows, {variant_.heads, variant_.value_depth}));
    if (scenario.lse) args.lse = rig_.output(DType::f32, lse);

    args.max_keys = std::max<std::int64_t>(sizes.keys, scenario.max_keys);
    const Shape key_rows = place_keys(args, scenario.operand, keys, sizes.keys);
    args.k = rig_.random(variant_.kv_dtype(), joined(key_rows, {variant_.kv_heads, variant_.depth}));
    args.v = rig_.random(variant_.kv_dtype(), joined(key_rows, {variant_.kv_heads, variant_.value_depth}));
    for (Tensor* descale : {&args.k_descale, &args.v_descale}) {
      if (variant_.e4m3_kv) *descale = rig_.random(DType::f32, {sizes.batch, variant_.kv_heads}, 0.1F, 0.8F);
    }
    if (scenario.sinks) args.sinks = rig_.random(DType::f32, {variant_.heads});
    args.mask = transform(problem.mask(),
                          [&](const Mask::Node& node) { return stand_in(node, sizes, args.max_keys); });
    args.softcap = scenario.softcap;
    args.max_queries = sizes.queries;
    args.partitions = scenario.partitions;
    args.batch_invariant = variant_.batch_invariant;
    return args;
  }

  // Adds what locates the keys, and returns the leading dimensions of K and V.
  Shape place_keys(AttentionArgs& args, Operand operand, const std::vector<int>& keys, std::int64_t longest) {
    const auto batch = static_cast<std::int64_t>(keys.size());
    if (operand == Operand::ragged) {
      const std::int64_t total = std::accumulate(keys.begin(), keys.end(), std::int64_t{0});
      // A total past 31 bits is refused with the rest of the arguments.
      args.kv_offsets = rig_.integers(total <= kMaxLength ? offsets_of(keys) : std::vector<int>(batch + 1));
      return {total};
    }
    if (operand != Operand::dense || std::count(keys.begin(), keys.end(), args.max_keys) != batch) {
      args.kv_lengths = rig_.integers(keys);
    }
    if (operand == Operand::continuous) args.slot_table = rig_.integers(shuffled(batch));
    if (operand != Operand::paged) return {batch, longest};

    const auto width = ceil_div<std::int64_t>(args.max_keys, variant_.page);
    std::int64_t pages = 0;
    for (const int length : keys) pages += ceil_div(length, variant_.page);
    const std::vector<int> order = shuffled(pages);
    rig_.expect_room(batch * width * sizeof(int));
    std::vector<int> table(batch * width);
    auto next = order.begin();
    for (std::int64_t b = 0; b < batch; ++b) {
      const int count = ceil_div(keys[b], variant_.page);
      std::copy_n(next, count, table.begin() + b * width);
      next += count;
    }
    args.page_table = rig_.integers(table, {batch, width});
    return {pages, variant_.page};
  }

  Mask stand_in(const Mask::Node& node, const Sizes& sizes, std::int64_t bound) {
    switch (node.kind) {
      case Mask::Kind::chunked:
        return Mask::chunked(node.a, node.first ? rig_.zeros(DType::i32, {sizes.batch}) : Tensor());
      case Mask::Kind::key_range: return Mask::key_range(rig_.zeros(DType::i32, {sizes.batch}), {});
      case Mask::Kind::alibi: return Mask::alibi(rig_.random(DType::f32, {variant_.heads}, 0.002F, 0.01F));
      case Mask::Kind::custom: return Mask::custom(rig_.stand_in(node.functor, sizes.keys + sizes.queries));
      case Mask::Kind::tensor: {
        // Each row is the previous one shifted, which saves the memory of a full matrix.
        const Tensor line = rig_.random(node.first.dtype, {sizes.queries + bound + 1});
        return Mask::tensor(Tensor(line.data, line.dtype, {1, sizes.queries, bound}, {0, 1, 1}));
      }
      default: return mask_of(node);
    }
  }

  Rig rig_;
  Stream stream_;
  Variant variant_;
  std::vector<AttentionArgs> sets_;
  AttentionArgs expected_;
};

}  // namespace

std::unique_ptr<Exercise> AttentionProblem::exercise(const ExerciseSetup& setup) const {
  return std::make_unique<AttentionExercise>(*this, setup);
}

}  // namespace hotforge::attention
