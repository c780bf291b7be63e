// What a server relies on: graphs, streams, and the same bits every time.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "driver/stream.h"
#include "tests/attention_gpu/jobs.h"

namespace hotforge::testing {
namespace {

class DecodeServing : public AttentionGpuTest {};

Case batch_of(std::vector<int> queries, std::vector<int> keys) {
  return {.queries = std::move(queries),
          .keys = std::move(keys),
          .mask = causal(),
          .dtype = DType::bf16,
          .out_dtype = DType::f32,
          .operand = Operand::paged,
          .ragged_queries = true,
          .sharpness = 3};
}

// A sequence's outputs and LSEs.
std::vector<double> results_of(const Instance& instance, int batch) {
  const Case& c = instance.description();
  std::vector<double> values;
  for (Element at{batch, 0, 0, 0}; at.row < c.queries[batch]; ++at.row) {
    for (at.head = 0; at.head < c.heads; ++at.head) {
      values.push_back(instance.lse(batch, at.row, at.head));
      for (at.column = 0; at.column < c.depth; ++at.column) values.push_back(instance.out(at));
    }
  }
  return values;
}

void fetch(const Instance& instance, const Mirror& mirror) {
  mirror.download(instance.args().out);
  mirror.download(instance.args().lse);
}

TEST_F(DecodeServing, AGraphFollowsNewLengthsAndPages) {
  for (const char* pins :
       {"", "family=decode balance=1", "family=decode balance=0", "family=decode warp_split_k=0"}) {
    jobs_.emplace_back([=](Stream stream) -> std::string {
      Instance instance({.queries = {1, 1, 1, 1},
                         .keys = {2048, 17, 0, 300},
                         .operand = Operand::paged,
                         .q = [](const Element&) { return 0; },
                         .v = [](const Element& at) { return at.row; }});
      const Mirror mirror(instance.arena(), stream);
      const AttentionArgs args = instance.args(mirror);
      const std::vector<int> ones(4, 1);
      driver::upload(args.kv_lengths.data, ones.data(), sizeof(int) * ones.size(), stream);
      driver::fill(args.page_table.data, 0, sizeof(int) * 4 * args.page_table.shape[1], stream);
      const driver::Graph graph(stream, [&] { flash_attention(args, stream, {.pins = Config(pins)}); });
      graph.launch(stream);
      mirror.upload(instance.args().kv_lengths);
      mirror.upload(instance.args().page_table);

      for (const bool after_larger_call : {false, true}) {
        if (after_larger_call) Instance(batch_of(std::vector(40, 8), std::vector(40, 200))).run({}, stream);
        instance.poison();
        mirror.upload(instance.args().out);
        graph.launch(stream);
        fetch(instance, mirror);
        if (std::string complaint = instance.check(); !complaint.empty()) return complaint;
        const auto out = [&](int batch) { return instance.out({batch, 0, 0, 0}); };
        if (std::vector{out(0), out(1), out(2), out(3)} != std::vector{1023.5, 8.0, 0.0, 149.5})
          return "the means are wrong";
      }
      return {};
    });
  }
}

TEST_F(DecodeServing, OnePlanRunsOnManyStreamsAtOnce) {
  const auto make = [](unsigned seed) {
    Case c = batch_of({1, 1, 1}, {2500, 40, 900});
    c.seed = seed;
    return c;
  };
  Instance first(make(0));
  const Mirror first_mirror(first.arena(), nullptr);
  const AttentionPlan plan = prepare(first.args(first_mirror), {.pins = Config("family=decode balance=1")});
  ASSERT_GT(plan.workspace_bytes(), 0);
  for (unsigned seed = 1; seed <= 8; ++seed) {
    jobs_.emplace_back([=](Stream stream) {
      const driver::OwnedStream other;
      Instance a(make(seed));
      Instance b(make(seed + 100));
      const Mirror mirror_a(a.arena(), stream);
      const Mirror mirror_b(b.arena(), other.get());
      const AttentionArgs args_a = a.args(mirror_a);
      const AttentionArgs args_b = b.args(mirror_b);
      for (int i = 0; i < 200; ++i) {
        plan.run(args_a, stream);
        plan.run(args_b, other.get());
      }
      fetch(a, mirror_a);
      fetch(b, mirror_b);
      return a.check() + b.check();
    });
  }
}

TEST_F(DecodeServing, AHundredRerunsGiveTheSameBits) {
  for (const char* pins : {"", "family=decode warp_split_k=0", "family=decode balance=0"}) {
    for (const Case& c : {batch_of({1}, {1024}), batch_of({2, 1, 4}, {6000, 33, 1500})}) {
      jobs_.emplace_back([=](Stream stream) -> std::string {
        Instance instance(c);
        instance.run(Config(pins), stream);
        const std::vector<double> first = results_of(instance, 0);
        const Mirror mirror(instance.arena(), stream);
        for (int i = 0; i < 100; ++i) {
          instance.poison();
          mirror.upload(instance.args().out);
          flash_attention(instance.args(mirror), stream, {.pins = Config(pins)});
          fetch(instance, mirror);
          if (results_of(instance, 0) != first) return fmt::format("run {} differs; with {}", i, pins);
        }
        return instance.check();
      });
    }
  }
}

// Values that depend on a sequence's identity, and not on its place in the batch.
std::function<double(const Element&)> values_for(const std::vector<int>& identities, unsigned salt) {
  return [=](const Element& at) {
    unsigned bits = salt;
    for (const int part : {identities[at.batch], at.row, at.head, at.column}) {
      bits = (bits + part) * 0x9E3779B1;
      bits ^= bits >> 15;
    }
    return bits % 1024 / 256.0 - 2;
  };
}

// Runs one set of sequences in several companies. Returns the first difference in any of them.
std::string difference_between_batches(const Case& variant, Stream stream) {
  const std::vector<int> queries{1, 1, 4, 16, 17, 150, 1};
  const std::vector<int> keys{9000, 100, 1300, 700, 600, 2100, 513};
  std::vector<int> crowd(70, 6);
  crowd.insert(crowd.begin() + 31, {2, 0, 1, 3});
  std::vector<std::vector<double>> seen(keys.size());
  for (const std::vector<int>& batch :
       {{0}, {1}, {2}, {3}, {4}, {5}, {6, 3, 0}, {5, 4, 3, 2, 1, 0, 6}, {1, 4, 5, 5}, crowd}) {
    Case c = variant;
    for (const int identity : batch) {
      c.queries.push_back(queries[identity]);
      c.keys.push_back(keys[identity]);
    }
    c.q = values_for(batch, 1);
    c.k = values_for(batch, 2);
    c.v = values_for(batch, 3);
    Instance instance(c);
    if (std::string complaint = run_and_check(instance, {}, stream); !complaint.empty()) return complaint;
    for (int b = 0; b < std::ssize(batch); ++b) {
      std::vector<double>& first = seen[batch[b]];
      if (first.empty()) first = results_of(instance, b);
      if (first != results_of(instance, b))
        return fmt::format("sequence {} has other bits in {}", b, c.text());
    }
  }
  return {};
}

TEST_F(DecodeServing, InvariantBitsDoNotDependOnTheBatch) {
  Case plain = batch_of({}, {});
  plain.depth = 64;
  plain.batch_invariant = true;
  Case windowed = plain;
  windowed.mask = window(1200, 0);
  windowed.sinks = {1, 2};
  windowed.operand = Operand::ragged;
  Case narrow = plain;
  narrow.e4m3_kv = true;
  narrow.k_descales = {0.7F};
  for (const Case& c : {plain, windowed, narrow}) {
    jobs_.emplace_back([=](Stream stream) { return difference_between_batches(c, stream); });
  }
  // The comparison can fail: without the option, the cuts follow the batch.
  plain.batch_invariant = false;
  jobs_.emplace_back([=](Stream stream) {
    const std::string difference = difference_between_batches(plain, stream);
    return difference.starts_with("sequence") ? "" : "no difference without batch_invariant: " + difference;
  });
}

TEST_F(DecodeServing, MhaSm90TakesTokensAndPartitions) {
  if (current_gpu().arch != 90) GTEST_SKIP() << "mha_sm90 needs SM90";
  for (const int partitions : {0, 1, 5}) {
    jobs_.emplace_back([=](Stream stream) {
      Case c = batch_of({1, 2}, {3000, 200});
      c.partitions = partitions;
      Instance instance(c);
      const Mirror mirror(instance.arena(), stream);
      mha_sm90(instance.args(mirror), stream);
      fetch(instance, mirror);
      return instance.check();
    });
  }
}

}  // namespace
}  // namespace hotforge::testing
