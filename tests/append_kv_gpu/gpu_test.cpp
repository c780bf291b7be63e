// append_kv on a GPU, against the definition.
#include <nlohmann/json.hpp>

#include "runtime/engine.h"
#include "tests/append_kv/harness/instance.h"
#include "tests/support/gpu.h"

namespace hotforge::testing {
namespace {

using enum DType;

class AppendTest : public JobsTest {
 protected:
  void with_seeds(const append::Variant& variant, unsigned seeds, int most_tokens) {
    jobs_.emplace_back([=](Stream stream) {
      for (unsigned seed = 0; seed < seeds; ++seed) {
        AppendInstance instance(variant, seed, most_tokens);
        instance.run(stream);
        if (std::string complaint = instance.check(); !complaint.empty()) return complaint;
      }
      return std::string();
    });
  }
};

class AppendSmoke : public AppendTest {};
class AppendCases : public AppendTest {};

TEST_F(AppendSmoke, WithAndWithoutRotation) {
  with_seeds({bf16, bf16, 2, 64, 64}, 20, 40);
  with_seeds({f16, e4m3, 2, 64, 32, 32, f32, 4, f16}, 20, 9);
  with_seeds({bf16, bf16, 3, 13, 5, 6, bf16, 3, bf16, true}, 20, 9);
}

TEST_F(AppendCases, EveryDtypeIntoEveryCache) {
  for (const DType dtype : {bf16, f16, f32, e4m3}) {
    for (const DType cache : {dtype, e4m3}) {
      for (const bool unaligned : {false, true}) {
        with_seeds({dtype, cache, 2, 24, 8, 0, dtype, 0, dtype, unaligned}, 60, 100);
        with_seeds({dtype, cache, 2, 80, 40, 48, cache == e4m3 ? f32 : dtype, 6, bf16, unaligned}, 60, 9);
      }
    }
  }
}

TEST_F(AppendCases, TheTunersOwnCheckPasses) {
  for (const char* keys :
       {R"({"kv_heads": 8, "depth": 128, "sequences": 64})",
        R"({"kv_heads": 2, "depth": 64, "v_depth": 24, "kv_dtype": "e4m3", "rotary": 32, "heads": 4,
                               "rotary_interleaved": true, "sequences": 5, "tokens": 333})"}) {
    jobs_.emplace_back([=](Stream stream) {
      const Json object = Json::parse(keys);
      CaseReader reader(object);
      const auto problem = append::kOperation.read_case(reader);
      detail::Engine& engine = Runtime::global().engine();
      const driver::Context& context = driver::Context::current();
      return problem->test_inputs(engine.test_setup(context, stream, 0))
          ->check(*engine.plan(problem, context).launcher, nullptr)
          .detail;
    });
  }
}

}  // namespace
}  // namespace hotforge::testing
