// Functors in problems and workload files, which hold no pointers.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "hotforge/functor.h"

namespace hotforge {

/// A tensor with the same dtype and shape whose address must never be used.
Tensor without_memory(Tensor tensor);
Functor without_memory(const Functor& functor);

/// {"name": ..., "source": ..., "fields": [{"name": ..., "dtype": ..., "shape": [...] or "value": ...}]}
nlohmann::ordered_json write_functor(const Functor& functor);
Functor read_functor(const nlohmann::ordered_json& object);

}  // namespace hotforge
