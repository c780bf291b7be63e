// What lies around the arithmetic: padding rows, NaN, and bounds that are wrong.
#include <fmt/core.h>

#include "base/tensor.h"
#include "tests/attention_gpu/jobs.h"

namespace hotforge::testing {
namespace {

class AttentionEdgesSmoke : public AttentionGpuTest {};
class AttentionEdges : public AttentionGpuTest {};

/// Runs with the arguments changed.
Runner changing(const std::function<void(Instance&, AttentionArgs&)>& change) {
  return [=](Instance& instance, const Config& config, Stream stream) {
    AttentionArgs changes = instance.args();
    change(instance, changes);
    instance.poison();
    const Mirror mirror(instance.arena(), stream);
    flash_attention(on_device(changes, mirror), stream, {.pins = config});
    mirror.download(instance.args().out);
    mirror.download(instance.args().lse);
  };
}

Case padded(std::vector<int> queries, bool ragged) {
  std::vector<int> keys(queries.size(), 300);
  return {.queries = std::move(queries),
          .keys = std::move(keys),
          .mask = causal(),
          .operand = Operand::paged,
          .ragged_queries = ragged,
          .spare_rows = ragged ? 70 : 0,
          .fill_out = true,
          .fill_lse = true};
}

TEST_F(AttentionEdgesSmoke, PaddingIsFilled) {
  for (const bool ragged : {false, true}) {
    for (const std::vector<int>& queries : {std::vector{200, 0, 3, 129}, {1, 0, 2}, {0, 0}}) {
      Case c = padded(queries, ragged);
      on_each_family(c);
      c.batch_invariant = true;
      with_pins(c, "");
    }
  }
}

TEST_F(AttentionEdges, PaddingIsFilledByEveryCandidateAndOnlyWhereAsked) {
  for (const std::vector<int>& queries : {std::vector{200, 0, 3, 129}, {1}})
    on_each_candidate(padded(queries, true));
  for (const Strides strides : {Strides::transposed, Strides::interleaved, Strides::misaligned}) {
    for (const bool ragged : {false, true}) {
      Case c = padded({70, 1, 5}, ragged);
      c.strides = strides;
      c.out_dtype = DType::f32;
      c.value_depth = 72;
      (ragged ? c.fill_out : c.fill_lse) = false;
      on_each_family(c);
    }
  }
  Case many = padded(std::vector(300, 1), true);
  many.queries[150] = 0;
  on_each_family(many);
  on_each_family(padded({}, true));
}

TEST_F(AttentionEdges, FillingSparesQueriesWhereOffsetsFallAgain) {
  for (const int spare : {0, -1}) {
    on_each_family_by(
        changing([=](Instance& instance, AttentionArgs& args) {
          args.q_offsets = instance.arena().integers({0, 2, 3, spare, spare, spare, spare, spare});
        }),
        padded({2, 1, 0, 0, 0, 0, 0}, true), {}, "decode");
  }
}

TEST_F(AttentionEdges, BoundsOnlyChooseTheConfig) {
  const Runner understated =
      changing([](Instance&, AttentionArgs& args) { args.max_queries = args.max_keys = 1; });
  for (const bool ragged : {false, true}) {
    Case c = padded({200, 0, 3, 129}, ragged);
    c.keys = {200, 5, 5000, 700};
    on_each_family_by(understated, c);

    c.batch_invariant = true;
    jobs_.emplace_back([=](Stream stream) {
      Instance instance(c);
      const Tensor& out = instance.args().out;
      const auto bits = [&] { return std::string(static_cast<char*>(out.data), 2 * elements(out)); };
      instance.run({}, stream);
      const std::string expected = bits();
      understated(instance, {}, stream);
      return bits() == expected ? instance.check() : "a low bound changed the bits of an invariant call";
    });
  }
}

TEST_F(AttentionEdges, ANanInAKeyOrValueReachesTheOutput) {
  for (int choice = 0; choice < 32; ++choice) {
    const bool in_key = (choice & 1) != 0;
    const auto one_nan = [](const Element& at) {
      return at.row == 2500 && at.column == 5 && at.head == 0 ? NAN : at.row % 3;
    };
    const Case c{.queries = {(choice & 2) != 0 ? 150 : 1},
                 .keys = {3000},
                 .dtype = (choice & 4) != 0 ? DType::bf16 : DType::f16,
                 .depth = 64,
                 // Huge scores take another way through the softmax.
                 .scale = (choice & 8) != 0 ? 1e4F : 0.01F,
                 .k = in_key ? one_nan : std::function<double(const Element&)>(),
                 .v = in_key ? std::function<double(const Element&)>() : one_nan,
                 .e4m3_kv = (choice & 16) != 0};
    for (const Config& config : configs_for(Instance(c), false)) {
      jobs_.emplace_back([=](Stream stream) -> std::string {
        Instance instance(c);
        instance.run(config, stream);
        for (Element at{}; at.row < c.queries[0]; ++at.row) {
          for (at.head = 0; at.head < c.heads; ++at.head) {
            for (at.column = 0; at.column < c.depth; ++at.column) {
              if (std::isnan(instance.out(at)) == (at.head < 4 && (in_key || at.column == 5))) continue;
              return fmt::format("row {} head {} column {} is {}, with a NaN in {}; in {}; with {}", at.row,
                                 at.head, at.column, instance.out(at), in_key ? "K" : "V", c.text(),
                                 config.text());
            }
          }
        }
        return {};
      });
    }
  }
}

TEST_F(AttentionEdges, ChunksMayStartAnywhere) {
  for (const std::vector<int>& queries : {std::vector{200, 3, 70}, {1, 2, 1}})
    on_each_family({.queries = queries, .keys = {333, 500, 40}, .mask = shifted_chunks(100) & causal()});
}

TEST_F(AttentionEdges, ADescaleMayBeOneValue) {
  on_each_family_by(
      changing([](Instance&, AttentionArgs& args) {
        for (Tensor* descale : {&args.k_descale, &args.v_descale})
          *descale = Tensor(descale->data, DType::f32, {1});
      }),
      {.queries = {40, 3}, .keys = {90, 70}, .e4m3_kv = true, .k_descales = {0.5F}, .v_descales = {3}});
}

}  // namespace
}  // namespace hotforge::testing
