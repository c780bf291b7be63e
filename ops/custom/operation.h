// The operation "custom", of which every user's kernel is a variant. Its arguments are a Call.
#pragma once

#include "framework/operation.h"
#include "ops/custom/call.h"

namespace hotforge::custom {

const Operation& operation();

/// Null for a problem of another operation.
const Definition* definition_of(const Problem& problem);

}  // namespace hotforge::custom
