#include "module.h"

#include "errors.h"

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares the parameter.
NB_MODULE(_native, module) {
  using namespace hotforge::python;
  // Plans often sit in module globals or in a compiled model until the process ends.
  nb::set_leak_warnings(false);
  module.attr("version") = HOTFORGE_VERSION;
  translate_errors();
  bind_runtime(module);
  bind_masks(module);
  bind_operations(module);
  bind_kernels(module);
  bind_tools(module);
}
