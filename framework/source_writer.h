// Writes the few lines that specialise a template.
#pragma once

#include <compare>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "hotforge/functor.h"
#include "jit/source.h"

namespace hotforge {

/// The device type of a dtype: "BFloat16".
std::string_view device_type(DType dtype);

/// `steps` products of 64 rows and `width` columns into one accumulator.
struct WgmmaShape {
  int width = 0;
  int steps = 1;

  friend auto operator<=>(const WgmmaShape&, const WgmmaShape&) = default;
};

/// A kernel's template. Its namespace has `Kernel<Traits>`, with kThreads, kMinBlocks and run(const Params&),
/// and `Settings` if it has any.
struct KernelName {
  std::string_view header;
  std::string_view scope;
  /// The name that its entry point gets.
  const char* entry = nullptr;
};

/// A program is its includes, then for each kernel a struct of traits and its entry points.
class SourceWriter {
 public:
  /// Starts a kernel, which the next three add to. The first one names the program.
  SourceWriter& kernel(const KernelName& name);
  SourceWriter& constant(std::string_view type, std::string_view name, std::string_view value);
  SourceWriter& type(std::string_view name, std::string_view definition);
  /// Another entry point, for another template with the members of `Kernel`.
  SourceWriter& entry(std::string_view name, std::string_view kernel);

  SourceWriter& include(std::string_view header);
  /// Defines ptx::WgmmaRun for each shape, on fp16, bf16 or e4m3 operands. Call it at most once.
  SourceWriter& wgmma(DType operands, const std::set<WgmmaShape>& shapes);
  /// Defines `struct <type>` in the namespace `scope`, of the functor's fields and source. The included
  /// headers' names are visible to it. `<type>::from(const u64* words)` makes one from its fields' bits, a
  /// word each.
  SourceWriter& functor(std::string_view scope, std::string_view type, const Functor& functor);

  [[nodiscard]] jit::Source finish() const;

 private:
  struct Kernel {
    KernelName name;
    std::string traits;
    std::string entries;
  };

  void generate(const std::string& name, std::string text);

  std::vector<std::string> includes_{"templates/common/numeric.cuh"};
  std::vector<jit::Header> generated_;
  std::vector<Kernel> kernels_;
};

}  // namespace hotforge
