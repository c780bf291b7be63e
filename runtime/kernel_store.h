// Sources to binaries to loaded modules, each made once.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/maintenance.h"
#include "driver/context.h"
#include "driver/kernel.h"
#include "hotforge/runtime.h"
#include "jit/compiler.h"
#include "runtime/slots.h"

namespace hotforge::detail {

using BinaryPtr = std::shared_ptr<const cache::Binary>;

/// One of many binaries. Either `binary` or `error` is set.
struct Fetched {
  BinaryPtr binary;
  /// Whether this request compiled it.
  bool compiled = false;
  std::exception_ptr error;
};

/// Thread-safe: requests for one kernel wait for each other, and for no other kernel.
class KernelStore {
 public:
  KernelStore(const RuntimeOptions& options, cache::Cache& cache) : options_(options), cache_(cache) {}

  /// Reads the templates on first use. Does not load NVRTC.
  const jit::Compiler& compiler();
  std::string key(const jit::Source& source, const Gpu& gpu);

  /// Whether these templates still give a stored binary's key, for its source.
  bool is_current(const cache::BinaryEntry& entry);

  /// Null on a miss, which a cubin that the GPU's driver cannot load is too. Never compiles.
  BinaryPtr find(const jit::Source& source, const Gpu& gpu);
  /// Compiles on a miss or, in frozen mode, throws ErrorKind::not_cached.
  BinaryPtr get(const jit::Source& source, const Gpu& gpu);
  /// get() on a thread for each core, with results in the order of the sources. `done` hears of each as it
  /// ends, one at a time, on any thread. If it throws, no more are started and its exception passes through.
  std::vector<Fetched> get_all(std::span<const jit::Source> sources, const Gpu& gpu,
                               const std::function<void(std::size_t index, const Fetched&)>& done = {});

  /// Throws frozen mode's error. `what` says what the kernel is for.
  [[noreturn]] void refuse_miss(const jit::Source& source, const Gpu& gpu, std::string_view what);

  /// It stays loaded as long as the store lives, since a captured graph may refer to it.
  const driver::Module& load(const cache::Binary& binary, const driver::Context& context);

  /// Each kernel counts once, under whichever way it first came.
  [[nodiscard]] std::uint64_t compiles() const { return compiles_; }
  [[nodiscard]] std::uint64_t hits() const { return hits_; }

 private:
  struct Held {
    /// Weak, or a long search would keep every loser's cubin and PTX in memory.
    std::weak_ptr<const cache::Binary> binary;
    bool counted = false;
  };

  [[nodiscard]] jit::Options options_for(const Gpu& gpu) const;
  cache::Binary compile(const jit::Source& source, const Gpu& gpu, const std::string& key);
  Fetched fetch(const jit::Source& source, const Gpu& gpu, bool may_compile);
  Fetched require(const jit::Source& source, const Gpu& gpu);

  const RuntimeOptions& options_;
  cache::Cache& cache_;
  std::mutex compiler_mutex_;
  std::optional<jit::Compiler> compiler_;
  /// By key and Gpu::cuda.
  Slots<std::pair<std::string, int>, Held> binaries_;
  Slots<std::pair<const driver::Context*, std::string>, std::optional<driver::Module>> modules_;
  std::atomic<std::uint64_t> compiles_ = 0;
  std::atomic<std::uint64_t> hits_ = 0;
};

}  // namespace hotforge::detail
