#include "hotforge/attention.h"

#include <fmt/core.h>
#include <nanobind/stl/pair.h>

#include "errors.h"
#include "masks.h"
#include "operation.h"
#include "reports.h"

namespace hotforge::python {
namespace {

Mask read_mask(Call& call) {
  std::pair<int, int> sides(Mask::kUnlimited, Mask::kUnlimited);
  if (const nb::handle window = call.object("window")) {
    sides =
        convert<std::pair<int, int>>("window", window, "(left, right); a sliding window of W is (W - 1, 0)");
  }
  // One window is cheaper than its intersection with a causal mask. A bad side is left for Mask to refuse.
  if (call.flag("causal") && sides.second >= Mask::kUnlimited) sides.second = 0;
  Mask result = Mask::window(sides.first, sides.second);
  // The order is compiled in. This one is that of Mask::chunked_causal, and so of pre-warmed kernels.
  const Tensor starts = call.tensor("chunk_starts");
  if (const nb::handle chunk = call.object("chunk")) {
    result = Mask::chunked(convert<int>("chunk", chunk, "a whole number"), starts) & result;
  } else if (starts) {
    refuse("chunk_starts is given without chunk; pass the chunks' size too");
  }
  if (const Tensor first = call.tensor("first_keys")) result = result & Mask::key_range(first, {});
  if (const Tensor slopes = call.tensor("alibi_slopes")) result = result & Mask::alibi(slopes);

  const nb::handle mask = call.object("mask");
  if (!mask) return result;
  if (nb::isinstance<HeldMask>(mask)) return result & current_mask(call, mask);
  if (!nb::hasattr(mask, "__dlpack__")) refuse_type("mask", mask, "a hotforge.Mask or a CUDA tensor");
  return result & Mask::tensor(call.tensor("mask"));
}

// Returns `out`, or (out, lse) on request. `rows` is [B, S, H, D] or [total, H, D].
nb::object with_lse(Call& call, nb::object out, const Tensor& rows, std::string_view name, Tensor& lse) {
  if (!call.flag("return_lse")) {
    lse = call.tensor(name);
    return out;
  }
  auto shape = rows.shape;
  std::swap(shape[rows.rank - 2], shape[rows.rank - 3]);
  return nb::make_tuple(out, call.output(name, lse, std::span(shape).first(rows.rank - 1), nb::str("fp32")));
}

// The results' shapes are derived from this tensor before the library sees it.
Tensor read_rows(Call& call, std::string_view name) {
  const Tensor rows = call.tensor(name);
  if (rows.rank != 3 && rows.rank != 4) {
    refuse(fmt::format("{} has {} dimensions; pass [B, S, H, D] or [total, H, D]", name, rows.rank));
  }
  return rows;
}

struct Attention {
  using Args = AttentionArgs;
  static constexpr std::array<std::string_view, 3> kRequired{"q", "k", "v"};

  static nb::object read(Call& call, Args& args) {
    args.q = read_rows(call, "q");
    args.k = call.tensor("k");
    args.v = call.tensor("v");
    args.mask = read_mask(call);
    args.scale = call.number("scale");
    args.softcap = call.number("softcap").value_or(0);
    args.sinks = call.tensor("sinks");
    args.q_offsets = call.tensor("q_offsets");
    args.q_lengths = call.tensor("q_lengths");
    args.kv_offsets = call.tensor("kv_offsets");
    args.kv_lengths = call.tensor("kv_lengths");
    args.slot_table = call.tensor("slot_table");
    args.page_table = call.tensor("page_table");
    args.lengths_exclude_new = call.flag("lengths_exclude_new");
    args.new_key_offsets = call.tensor("new_key_offsets");
    args.top_left = call.flag("top_left");
    args.max_queries = call.integer("max_queries");
    args.max_keys = call.integer("max_keys");
    args.k_descale = call.tensor("k_descale");
    args.v_descale = call.tensor("v_descale");
    if (const nb::handle partitions = call.object("partitions")) {
      args.partitions = convert<int>("partitions", partitions, "a whole number");
    }
    args.batch_invariant = call.flag("batch_invariant");
    args.fill_out = call.flag("fill_out") || !call.object("out");
    args.fill_lse = call.flag("fill_lse") || !call.object("lse");

    const nb::handle dtype = call.object("out_dtype");
    if (dtype && call.object("out"))
      refuse("out and out_dtype are both given; out has a dtype, so drop out_dtype");
    auto shape = args.q.shape;
    shape[args.q.rank - 1] = args.v.shape[args.v.rank - 1];
    nb::object out =
        call.output("out", args.out, std::span(shape).first(args.q.rank), dtype ? dtype : Py_None);
    return with_lse(call, std::move(out), args.q, "lse", args.lse);
  }
};

struct Merge {
  using Args = MergeArgs;
  static constexpr std::array<std::string_view, 4> kRequired{"a", "a_lse", "b", "b_lse"};

  static nb::object read(Call& call, Args& args) {
    args.a = read_rows(call, "a");
    args.a_lse = call.tensor("a_lse");
    args.b = call.tensor("b");
    args.b_lse = call.tensor("b_lse");
    nb::object out = call.output("out", args.out, std::span(args.a.shape).first(args.a.rank));
    return with_lse(call, std::move(out), args.a, "out_lse", args.out_lse);
  }
};

template <bool kEncode>
nb::object describe_q(const nb::args& positional, const nb::kwargs& keywords) {
  constexpr std::array<std::string_view, 1> kRequired{"q"};
  Call call(kEncode ? "q_tma" : "q_tma_layout", kRequired, positional, keywords);
  const Tensor q = call.tensor("q");
  QTmaOptions options{.decoding = call.flag("decoding"), .fuse_gqa = call.flag("fuse_gqa")};
  for (const auto& [name, field] :
       {std::pair("bm", &options.bm), std::pair("group", &options.group),
        std::pair("swizzle", &options.swizzle), std::pair("num_qk_stages", &options.num_qk_stages)}) {
    if (const nb::handle value = call.object(name)) *field = convert<int>(name, value, "a whole number");
  }
  call.finish();
  if (!kEncode) return report(q_tma_layout(q, options), nb::none());
  const QTma encoded = q_tma(q, options);
  return report(encoded.layout, nb::bytes(encoded.map.data(), sizeof(encoded.map)));
}

}  // namespace

void bind_attention(nb::module_& module) {
  bind_call<Attention>(
      module, "flash_attention", flash_attention,
      "softmax(scale * q k^T + mask) v, for q [B, Sq, H, D] and k, v [B, Sk, Hkv, D].\n\n"
      "Keywords: causal, window, chunk, chunk_starts, first_keys, alibi_slopes, mask, top_left;\n"
      "scale, softcap, sinks; q_offsets, q_lengths, kv_offsets, kv_lengths, slot_table, page_table,\n"
      "lengths_exclude_new, new_key_offsets, max_queries, max_keys; out, out_dtype, lse, return_lse,\n"
      "fill_out, fill_lse; k_descale, v_descale, partitions, batch_invariant;\n"
      "stream, config, runtime, workspace.");
  bind_call<Attention>(module, "mha_sm90", mha_sm90,
                       "flash_attention held to the Hopper kernel: where that does not apply, an error.");
  bind_plan<Attention>(module, "prepare_attention", "AttentionPlan");

  bind_call<Merge>(module, "merge_attention", merge_attention,
                   "Joins two attention results over disjoint keys: (a, a_lse, b, b_lse).\n\n"
                   "Keywords: out, out_lse, return_lse; stream, config, runtime, workspace.");
  bind_plan<Merge>(module, "prepare_merge", "MergePlan");

  module.def("q_tma", describe_q<true>,
             "The TMA descriptor of q [rows, H, D] or [B, rows, H, D].\n\n"
             "Keywords: bm, group, swizzle, decoding, fuse_gqa, num_qk_stages.");
  module.def("q_tma_layout", describe_q<false>, "q_tma's geometry alone, which needs no driver.");
}

}  // namespace hotforge::python
