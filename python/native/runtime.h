// Arguments that name runtimes, configs and files.
#pragma once

#include <nanobind/nanobind.h>

#include "hotforge/config.h"
#include "hotforge/runtime.h"
#include "owned_runtime.h"

namespace hotforge::python {

/// Text or an os.PathLike; a list of them.
std::string read_path(std::string_view name, nanobind::handle value);
std::vector<std::string> read_paths(std::string_view name, nanobind::handle value);
/// Text or a dict.
Config read_config(nanobind::handle value);
std::shared_ptr<OwnedRuntime> read_runtime(nanobind::handle value);

}  // namespace hotforge::python
