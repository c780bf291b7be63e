#include "hotforge/fp8_index.h"

#include "operation.h"

namespace hotforge::python {
namespace {

struct Fp8Index {
  using Args = Fp8IndexArgs;
  static constexpr std::array<std::string_view, 6> kRequired{"q",   "q_s",          "k",
                                                             "k_s", "valid_length", "cache_row_offsets"};

  static nb::object read(Call& call, Args& args) {
    args.q = call.tensor("q");
    args.q_s = call.tensor("q_s");
    args.k = call.tensor("k");
    args.k_s = call.tensor("k_s");
    args.valid_length = call.tensor("valid_length");
    args.cache_row_offsets = call.tensor("cache_row_offsets");
    args.page_table = call.tensor("page_table");
    args.key_lengths = call.tensor("key_lengths");
    args.causal = call.flag("causal");
    args.key_starts = call.tensor("key_starts");
    args.key_ends = call.tensor("key_ends");
    args.relative = call.flag("relative");
    args.fill = call.flag("fill");
    args.fill_all = call.flag("fill_all") || !call.object("out");
    args.max_seq_len = call.integer("max_seq_len");
    args.max_num_keys = call.integer("max_num_keys");

    // A negative bound is left for the library to refuse.
    const std::int64_t room = args.page_table ? args.page_table.shape[1] * args.k.shape[1] : args.k.shape[0];
    const std::array shape{args.q.shape[0], args.max_num_keys > 0 ? args.max_num_keys : room};
    return call.output("out", args.out, shape, nb::str("fp32"));
  }
};

}  // namespace

template <>
inline constexpr std::size_t kOptional<Fp8Index> = 3;

void bind_fp8_index(nb::module_& module) {
  bind_call<Fp8Index>(
      module, "fp8_index", fp8_index,
      "out[t, j] = k_s[j] * sum_h q_s[t, h] * max(dot(q[t, h], k[j]), 0), over each token's own sequence:\n"
      "(q, q_s, k, k_s=None, valid_length=None, cache_row_offsets=None).\n\n"
      "A new result has max_num_keys columns, or as many as a sequence could have keys, and -inf wherever\n"
      "it gets no score. In your own out, such places stay unwritten unless fill or fill_all is set.\n\n"
      "Keywords: page_table, key_lengths; causal, key_starts, key_ends, relative, fill, fill_all;\n"
      "max_seq_len, max_num_keys; out; stream, config, runtime, workspace.");
  bind_plan<Fp8Index>(module, "prepare_fp8_index", "Fp8IndexPlan");
}

}  // namespace hotforge::python
