// The whole public API.
#pragma once

#include "hotforge/append_kv.h"
#include "hotforge/attention.h"
#include "hotforge/cache_files.h"
#include "hotforge/config.h"
#include "hotforge/error.h"
#include "hotforge/fp4_gemv.h"
#include "hotforge/fp8_index.h"
#include "hotforge/functor.h"
#include "hotforge/inspect.h"
#include "hotforge/mask.h"
#include "hotforge/plan.h"
#include "hotforge/prewarm.h"
#include "hotforge/q_tma.h"
#include "hotforge/runtime.h"
#include "hotforge/tensor.h"
#include "hotforge/workload.h"
