// Devices and contexts.
#pragma once

#include <string>
#include <string_view>

#include "base/gpu.h"
#include "hotforge/tensor.h"

struct CUctx_st;

namespace hotforge::driver {

struct Status {
  /// The newest CUDA that the driver supports, as "13.0"; empty where there is no driver.
  std::string version;
  /// Why no GPU can be used, with the fix; empty if the driver started.
  std::string fault;
  /// `version` as 1000 * major + 10 * minor; 0 where there is no driver.
  int cuda = 0;
};

/// Never throws.
Status status();

/// 0 where there is no driver or no GPU. Never throws.
int device_count();

/// The device, or the GPU that HOTFORGE_EMULATE has it stand in for. Makes no context.
Gpu describe_device(int device);

/// The device that holds `pointer`. Refuses host memory, naming it as `name`.
int device_of(std::string_view name, const void* pointer);

/// A CUDA context and its GPU. Instances live as long as the process, so their addresses identify them.
class Context {
 public:
  /// The thread's current context, or device 0's primary one if there is none.
  static const Context& current();
  /// The thread's current context if it is on `device`, or else that device's primary one.
  static const Context& for_device(int device);

  /// The context that work on `stream` runs in, if it is on this one's device: a green one's streams take
  /// work from any other. Otherwise this one.
  [[nodiscard]] const Context& for_stream(Stream stream) const;
  /// False once it is destroyed or its device is reset, even if a new context has its handle.
  [[nodiscard]] bool exists() const;

  CUctx_st* handle = nullptr;
  unsigned long long id = 0;
  int device = 0;
  /// With this context's share of the device.
  Gpu gpu;
};

/// Makes a context current for a scope, unless it already is.
class ContextScope {
 public:
  explicit ContextScope(const Context& context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

}  // namespace hotforge::driver
