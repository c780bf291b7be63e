// The way from any operation's public arguments to its launch. `args` points to the operation's own struct.
#pragma once

#include <optional>

#include "framework/operation.h"
#include "hotforge/plan.h"

namespace hotforge::detail {

/// Finds or makes the call's plan, held to `family` if that is given. It lasts as long as its runtime.
HOTFORGE_API const PlanState& find_plan(const Operation& operation, const void* args,
                                        std::optional<Stream> stream, const CallOptions& options,
                                        std::string_view family = {});

void launch(const PlanState& plan, const void* args, Stream stream, const Workspace& workspace);

/// An operation's one-call form.
inline void call(const Operation& operation, const void* args, Stream stream, const CallOptions& options) {
  launch(find_plan(operation, args, stream, options), args, stream, options.workspace);
}

/// The result shares ownership of its engine, so it stays valid after its Runtime is gone.
HOTFORGE_API std::shared_ptr<const PlanState> prepare(const Operation& operation, const void* args,
                                                      const CallOptions& options);

}  // namespace hotforge::detail
