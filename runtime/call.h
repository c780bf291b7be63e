// The way from any operation's public arguments to its launch.
#pragma once

#include "base/overlap.h"
#include "runtime/engine.h"

namespace hotforge::detail {

/// Finds the one device that a call's tensors are on.
class DeviceCheck {
 public:
  /// Asks the driver about every tensor that does not name its device.
  DeviceCheck() = default;
  /// For a prepared plan: requires its device, and asks the driver at most once, to keep a launch cheap.
  explicit DeviceCheck(int device) : device_(device), questions_(1) {}

  /// A TensorVisitor.
  static void visit(void* check, std::string_view name, const Tensor& tensor);
  /// The current one, if no tensor had a device.
  [[nodiscard]] const driver::Context& context() const;

 private:
  int device_ = -1;
  /// The tensor that gave the device. A copy, as a visitor's names need not last.
  std::array<char, 48> first_{};
  int questions_ = INT32_MAX;
};

/// The part of the caller's workspace that the plan uses, after a check against its needs.
Tensor checked(const Workspace& workspace, const PlanState& plan);

/// Refuses a plan whose kernel went with its context.
void expect_loaded(const PlanState& plan);

template <class Args>
void launch(const PlanState& plan, const Args& args, Stream stream, const Workspace& workspace) {
  if (plan.barred) [[unlikely]]
    plan.refuse_launch();
  const auto& launcher = static_cast<const LauncherFor<Args>&>(*plan.launcher);
  const driver::ContextScope entered(*plan.context);
  if (plan.workspace_bytes == 0) return launcher.launch(args, stream, nullptr);
  if (workspace.data != nullptr || workspace.bytes != 0) {
    const Tensor memory = checked(workspace, plan);
    Written written("workspace", memory);
    Operation<Args>::visit_tensors(args, &written,
                                   [](void* state, std::string_view name, const Tensor& tensor) {
                                     static_cast<const Written*>(state)->expect_apart(name, tensor);
                                   });
    return launcher.launch(args, stream, static_cast<std::byte*>(memory.data));
  }
  const ScratchPool::Lease scratch(*plan.scratch, *plan.context, stream, plan.workspace_bytes);
  launcher.launch(args, stream, scratch.data());
}

inline Engine& engine_of(const CallOptions& options) {
  return (options.runtime != nullptr ? *options.runtime : Runtime::global()).engine();
}

template <class Args>
const PlanState& find_plan(const Args& args, std::optional<Stream> stream, const CallOptions& options,
                           std::string_view family) {
  CallKey key{
      .problem =
          [](const void* erased) { return Operation<Args>::problem(*static_cast<const Args*>(erased)); },
      .signature = Operation<Args>::signature(args),
      .family = family};
  DeviceCheck devices;
  Operation<Args>::visit_tensors(args, &devices, DeviceCheck::visit);
  if (options.workspace.data != nullptr) {
    DeviceCheck::visit(&devices, "workspace", Tensor(options.workspace.data, DType::u8, {1}));
  }
  key.context = &devices.context().for_stream(stream.value_or(nullptr));
  return engine_of(options).plan_call(key, &args, options.pins, stream);
}

/// An operation's one-call form, held to `family` if that is given.
template <class Args>
void call(const Args& args, Stream stream, const CallOptions& options, std::string_view family = {}) {
  launch(find_plan(args, stream, options, family), args, stream, options.workspace);
}

/// The plan shares ownership of its engine, so it stays valid after its Runtime is gone.
template <class Args>
PlanFor<Args> prepare(const Args& args, const CallOptions& options) {
  const PlanState& plan = find_plan(args, std::nullopt, options, {});
  return PlanFor<Args>(std::shared_ptr<const PlanState>(engine_of(options).shared_from_this(), &plan));
}

}  // namespace hotforge::detail

template <class Args>
void hotforge::PlanFor<Args>::run(const Args& args, Stream stream, Workspace workspace) const {
  detail::expect_loaded(state());
  detail::DeviceCheck devices(state().context->device);
  Operation<Args>::visit_tensors(args, &devices, detail::DeviceCheck::visit);
  detail::launch(state(), args, stream, workspace);
}
