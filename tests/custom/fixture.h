// A small kernel of a user's, and a runtime to run it in.
#pragma once

#include <gmock/gmock.h>

#include "hotforge/hotforge.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/support/host.h"

namespace hotforge::testing {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Kind = Kernel::Kind;

inline Kernel::Spec scale_spec() {
  return {.name = "scale",
          .source =
              "__global__ void scale(const T* x, T* out, int rows, float factor) {\n"
              "  out[threadIdx.x] = T(factor * N * THREADS * x[rows]);\n"
              "}\n",
          .arguments = {{"x", Kind::input, "T", {"rows", "N"}},
                        {"out", Kind::output, "T", {"rows", "N"}},
                        {"rows", Kind::scalar, "int32"},
                        {.name = "factor", .kind = Kind::scalar, .dtype = "fp32", .default_value = 2}},
          .constants = {"N"},
          .settings = {{"THREADS", {128, 64, 256}}},
          .launch = {.grid = {{"rows", 4}}, .block = {"THREADS"}}};
}

inline Kernel::Case scale_case(int rows = 10) { return {{{"T", DType::bf16}}, {{"rows", rows}, {"N", 64}}}; }

inline Tensor matrix(std::int64_t rows = 10, std::int64_t columns = 64, DType dtype = DType::bf16) {
  return unread(dtype, {rows, columns}, 0);
}

class CustomTest : public ::testing::Test {
 protected:
  CustomTest() { fake::reset(); }

  void call(const Kernel& kernel, const std::vector<Kernel::Value>& values, std::string_view pins = "") {
    kernel(values, nullptr, {Config(pins), &runtime_});
  }
  static fake::Launch last_launch() { return fake::record().launches.at(fake::record().launches.size() - 1); }

  /// Of the default config's binary, for an H100.
  std::string key_of(const Kernel& kernel) {
    return inspect(kernel.workload({scale_case()}), Emit::source, {&runtime_, "h100"}).at(0).key;
  }
  std::string compile_error(const Kernel::Spec& spec) {
    return error_of(ErrorKind::compile, [&] { call(Kernel(spec), {matrix(), matrix()}); });
  }

  TemporaryFolder folder_;
  Runtime runtime_{{.cache = folder_ / "cache.db"}};
};

}  // namespace hotforge::testing
