// Masks and functors. Their Python objects keep their tensors in the tuples `_inputs` and `_outputs`, where
// torch.compile sees them. Each call reads those anew, as their memory may have moved.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <map>
#include <string>

#include "call.h"
#include "hotforge/mask.h"

namespace hotforge::python {

/// Gives an object's tensors in turn, each under a name for errors.
using NextTensor = std::function<Tensor(std::string_view name)>;

struct HeldFunctor {
  Functor functor;
  /// By field.
  std::map<std::string, nb::object> tensors;
};

struct HeldMask {
  std::function<Mask(const NextTensor&)> make = [](const NextTensor&) { return Mask(); };
};

/// What a HeldMask's or a HeldFunctor's object stands for in this call.
Mask current_mask(Call& call, nb::handle mask);
Functor current_functor(Call& call, nb::handle functor);

void bind_masks(nb::module_& module);

}  // namespace hotforge::python
