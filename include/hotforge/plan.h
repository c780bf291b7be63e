// A kernel chosen, compiled and loaded ahead of its launches.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "hotforge/config.h"
#include "hotforge/tensor.h"

namespace hotforge {

class Runtime;

/// Where a plan's config came from, best first.
enum class Origin {
  pinned,     ///< The caller's pins left one candidate.
  tuned,      ///< Measured on this GPU model for this bucket of sizes.
  stale,      ///< The same, but its kernel has changed since.
  nearby,     ///< Measured for another bucket, or on another GPU of this architecture.
  heuristic,  ///< The untuned default.
};

/// "pinned", "tuned", "stale", "nearby" or "default".
HOTFORGE_API std::string_view to_string(Origin origin);

/// A kernel family that was passed over for a slower one.
struct Rejection {
  std::string family;
  std::string reason;
};

/// Device memory for a launch's partial results and counters. It must be 256-byte aligned, be zeroed
/// before its first use, and serve one stream at a time. Any number of plans may then share it.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

struct CallOptions {
  /// Config values to keep, such as Config("family=fa2 bn=64").
  Config pins;
  /// Null means Runtime::global().
  Runtime* runtime = nullptr;
  /// Left to the runtime when empty.
  Workspace workspace;
};

namespace detail {
class PlanState;
}

/// What all operations' plans tell about themselves. Plans are immutable, cheap to copy and thread-safe.
class HOTFORGE_API Plan {
 public:
  explicit Plan(std::shared_ptr<const detail::PlanState> state) : state_(std::move(state)) {}

  [[nodiscard]] const Config& config() const;
  [[nodiscard]] std::string_view family() const;
  [[nodiscard]] Origin origin() const;
  /// Why each faster family does not apply.
  [[nodiscard]] const std::vector<Rejection>& rejections() const;
  [[nodiscard]] std::size_t workspace_bytes() const;
  /// The generated CUDA C++ that specialises the kernel's template.
  [[nodiscard]] std::string source() const;
  /// Throws ErrorKind::not_cached if the kernel came from a cache that was exported without PTX.
  [[nodiscard]] std::string ptx() const;

 protected:
  /// `args` points to the argument struct of the plan's operation.
  void launch(const void* args, Stream stream, Workspace workspace) const;

 private:
  std::shared_ptr<const detail::PlanState> state_;
};

/// A plan for the operation whose arguments are `Args`.
template <class Args>
class PlanFor : public Plan {
 public:
  using Plan::Plan;

  /// Checks the arguments and launches, with no look-up. Pointers, strides and sizes may differ from those
  /// the plan was prepared with; what is compiled in (dtypes, heads, depth, kinds of mask) may not.
  void run(const Args& args, Stream stream = nullptr, Workspace workspace = {}) const {
    launch(&args, stream, workspace);
  }
};

}  // namespace hotforge
