// An attention call on the GPU, for tests of the runtime around it.
#pragma once

#include "driver/stream.h"
#include "hotforge/runtime.h"
#include "tests/attention/harness/instance.h"

namespace hotforge::testing {

inline Case prefill(unsigned seed = 1) { return {.queries = {300, 200}, .keys = {300, 400}, .seed = seed}; }

inline Case decode(unsigned seed = 1) {
  return {.queries = {1, 1}, .keys = {6000, 900}, .operand = Operand::paged, .seed = seed};
}

/// A case on the GPU, with a stream of its own.
struct Call {
  explicit Call(Case description) : instance(std::move(description)) {}

  void run(Runtime& runtime) const { flash_attention(args, stream(), {.runtime = &runtime}); }
  [[nodiscard]] Stream stream() const { return owned.get(); }

  /// What is wrong with the outputs, which are then poisoned again.
  std::string check() {
    for (const Tensor& output : {instance.args().out, instance.args().lse}) mirror.download(output);
    std::string complaint = instance.check();
    instance.poison();
    for (const Tensor& output : {instance.args().out, instance.args().lse}) mirror.upload(output);
    return complaint;
  }

  driver::OwnedStream owned;
  Instance instance;
  Mirror mirror{instance.arena(), stream()};
  AttentionArgs args = instance.args(mirror);
};

}  // namespace hotforge::testing
