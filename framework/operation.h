// An operation as the runtime and the bindings see it, and the registry of them. declaration.h makes one.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "framework/interface.h"
#include "framework/problem.h"

namespace hotforge {

class CaseReader;
class ModelCases;

/// A call's variant and bucket as plain numbers, so that a repeated call finds its plan without allocating.
/// Two calls of one operation with equal signatures have equal variants and buckets.
using Signature = std::array<std::int64_t, 24>;

/// What a workload case's `limits` may hold, and the other cases that it then stands for.
struct Limits {
  using Values = std::map<std::string, int>;

  /// Each key, with its largest value.
  std::vector<std::pair<std::string, int>> most;
  /// Changes the case to reach each bucket within the limits, and calls `visit` after each change.
  void (*expand)(nlohmann::ordered_json& object, const Values& limits,
                 const std::function<void()>& visit) = nullptr;
  /// Whether a case may leave some of the keys out.
  bool optional = false;
};

/// Limits on one integer key of the case.
Limits limit_on(const std::string& key, int most);

/// One size from each bucket between those of `least` and `most`.
std::vector<int> ladder(int least, int most);

/// `args` always points to the operation's public argument struct.
class Operation {
 public:
  Operation(std::string_view name, Interface interface, Limits limits);
  virtual ~Operation() = default;

  /// These two refuse bad arguments.
  [[nodiscard]] virtual Signature signature(const void* args) const = 0;
  [[nodiscard]] virtual std::shared_ptr<const Problem> problem(const void* args) const = 0;
  /// Reads the operation's own keys of a workload case.
  [[nodiscard]] virtual std::shared_ptr<const Problem> read_case(CaseReader& reader) const = 0;
  /// Adds the calls that serving a model makes.
  virtual void add_cases(ModelCases& /*model*/) const {}
  /// Declaration::samples.
  [[nodiscard]] virtual std::string_view samples() const { return "{}"; }

  /// Calls visit(name, tensor) for each tensor that is present, those of masks and functors too.
  template <class Visit>
  void for_each_tensor(const void* args, const Visit& visit, bool functors = true) const {
    const auto see = [&](std::string_view name, const Tensor& tensor) {
      if (tensor) visit(name, tensor);
    };
    const auto see_fields = [&](const Functor& functor) {
      for (const Functor::Field& field : functor.fields()) see(field.name, field.tensor);
    };
    for (const Argument* each : holders_) {
      if (each->is<Tensor>()) {
        see(each->name, each->member.of<Tensor>(args));
      } else if (each->is<Mask>()) {
        for (const Mask::Node& node : each->member.of<Mask>(args).nodes()) {
          see("the mask's tensor", node.first);
          see("the mask's tensor", node.second);
          see_fields(node.functor);
        }
      } else if (functors) {
        see_fields(each->member.of<Functor>(args));
      }
    }
    if (holders_.empty()) for_each_listed_tensor(args, see);
  }

  /// Refuses a written tensor whose elements share memory with each other.
  void check_strides(const void* args) const;
  /// Refuses one that shares memory with another tensor. A functor argument's are left out, as only its code
  /// knows which of their elements it touches.
  HOTFORGE_API void check_overlap(const void* args) const;

  /// As workload files and caches name it: "attention".
  const std::string_view name;
  const Interface interface;
  const Limits limits;

 private:
  /// For an operation whose interface has no tensors, as each call lists its own.
  virtual void for_each_listed_tensor(
      const void* /*args*/, const std::function<void(std::string_view, const Tensor&)>& /*visit*/) const {}

  /// The arguments that hold tensors, and those that are written.
  std::vector<const Argument*> holders_;
  std::vector<const Argument*> written_;
};

/// Call it before main(). The operation is never destroyed, as other threads may outlive the program's exit.
void register_operation(const Operation* operation);

/// In the order of their names.
HOTFORGE_API const std::vector<const Operation*>& operations();

/// Reads a workload case's `op` and that operation's keys, and leaves the rest to the caller.
std::shared_ptr<const Problem> read_problem(CaseReader& reader);

}  // namespace hotforge
