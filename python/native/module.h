// The parts of hotforge._native. Users see them through the Python modules, which give them signatures.
#pragma once

#include <nanobind/nanobind.h>

namespace hotforge::python {

void bind_runtime(nanobind::module_& module);
void bind_masks(nanobind::module_& module);
void bind_operations(nanobind::module_& module);
/// Users' own kernels. It follows bind_operations().
void bind_kernels(nanobind::module_& module);
/// Workloads, pre-warming, cache files and q_tma.
void bind_tools(nanobind::module_& module);

/// Does the work without the GIL.
auto unlocked(const auto& work) {
  const nanobind::gil_scoped_release released;
  return work();
}

}  // namespace hotforge::python
