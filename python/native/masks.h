// The Mask and Functor of hotforge._masks, as the library's. Each call reads their tensors anew, as the
// memory may have moved.
#pragma once

#include <nanobind/nanobind.h>

#include "call.h"
#include "hotforge/mask.h"

namespace hotforge::python {

/// `value` may also be a tensor.
Mask read_mask(std::string_view name, nb::handle value, Call& call);
Functor read_functor(std::string_view name, nb::handle value, Call& call);

}  // namespace hotforge::python
