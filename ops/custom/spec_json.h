// A user's kernel as JSON, which is how workloads, the tuning worker and Python carry it.
#pragma once

#include "framework/case_reader.h"
#include "hotforge/kernel.h"

namespace hotforge::custom {

/// Checks only the form. `file` is a name for errors, and there are no include_dirs: JSON reads no file.
Kernel::Spec read_spec(const Json& object);
Json write_spec(const Kernel::Spec& spec);

/// A scalar's value. JSON has no infinity or NaN, so those are written as the largest floats.
Kernel::Value read_value(std::string_view name, const Json& value);
Json write_value(const Kernel::Value& value);

/// For bindings: read_spec() and write_spec() with text.
HOTFORGE_API Kernel::Spec parse_spec(std::string_view text);
HOTFORGE_API std::string spec_text(const Kernel& kernel);

}  // namespace hotforge::custom
