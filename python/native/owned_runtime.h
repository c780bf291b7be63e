// A runtime that the garbage collector may drop at any moment.
#pragma once

#include <map>
#include <memory>
#include <utility>

#include "driver/stream.h"
#include "hotforge/runtime.h"

namespace hotforge::python {

/// Dropping one that has loaded kernels only retires it, as they may be queued, and this thread may be
/// capturing. The next launch of any OwnedRuntime outside a capture frees it. One whose kernels are in a
/// graph is never freed. Guarded by the GIL.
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

  Runtime runtime_;
  bool has_kernels_ = false;
  bool captured_ = false;
  /// After the last launch on each device and stream.
  std::map<std::pair<int, Stream>, driver::Event> events_;
};

}  // namespace hotforge::python
