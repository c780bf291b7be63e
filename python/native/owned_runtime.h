// A runtime that the garbage collector may drop at any moment.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "driver/context.h"
#include "driver/stream.h"
#include "hotforge/runtime.h"

namespace hotforge::python {

/// Dropping one that has loaded kernels only retires it, as they may be queued or in a graph, and this thread
/// may be capturing. Once they are neither, the next launch of any OwnedRuntime outside a capture frees it.
/// Guarded by the GIL.
class OwnedRuntime {
 public:
  explicit OwnedRuntime(const RuntimeOptions& options) : runtime_(options) {}
  static std::shared_ptr<OwnedRuntime> make(const RuntimeOptions& options);

  Runtime* get() { return &runtime_; }
  /// The same, for a call or a plan.
  Runtime* for_kernels();
  /// Must follow each launch.
  void launched(int device, Stream stream);

 private:
  static void drop(OwnedRuntime* runtime);
  static void free_retired();
  [[nodiscard]] bool in_use() const;

  Runtime runtime_;
  bool has_kernels_ = false;
  /// The graphs that have its kernels. A thread of the driver counts them down.
  std::atomic<int> graphs_ = 0;
  std::optional<std::uint64_t> last_capture_;
  /// After the last launch on each stream.
  std::map<std::pair<const driver::Context*, Stream>, driver::Event> events_;
};

}  // namespace hotforge::python
