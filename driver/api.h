// libcuda's entry points. Private to this layer, which alone sees cuda.h.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <cstddef>
#include <string>

#include "driver/context.h"
#include "driver/stream.h"

// Each entry point, with the CUDA version that gave it the signature used here. Asking for that version, and
// not the header's, keeps later changes of signature away.
// clang-format off
#define HOTFORGE_DRIVER_CALLS(X)                                                                      \
  X(Init, 2000) X(GetErrorName, 6000) X(GetErrorString, 6000)                                         \
  X(DeviceGetCount, 2000) X(DeviceGet, 2000) X(DeviceGetName, 2000) X(DeviceGetAttribute, 2000)       \
  X(DevicePrimaryCtxRetain, 7000) X(CtxGetCurrent, 4000) X(CtxGetId, 12000) X(CtxGetDevice, 2000)     \
  X(CtxPushCurrent, 4000) X(CtxPopCurrent, 4000) X(PointerGetAttributes, 7000)                        \
  X(MemAlloc, 3020) X(MemFree, 3020) X(MemGetInfo, 3020) X(MemsetD8Async, 3020)                       \
  X(MemcpyHtoDAsync, 3020) X(MemcpyDtoHAsync, 3020) X(MemcpyDtoDAsync, 3020)                          \
  X(ModuleLoadData, 2000) X(ModuleUnload, 2000) X(ModuleGetFunction, 2000) X(FuncSetAttribute, 9000)  \
  X(LaunchKernel, 4000) X(LaunchKernelEx, 11060) X(TensorMapEncodeTiled, 12000)                       \
  X(OccupancyMaxActiveBlocksPerMultiprocessor, 6050)                                                  \
  X(StreamCreate, 2000) X(StreamDestroy, 4000) X(StreamSynchronize, 2000) X(StreamGetId, 12000)       \
  X(StreamBeginCapture, 10010) X(StreamEndCapture, 10000) X(StreamGetCaptureInfo, 11030)              \
  X(ThreadExchangeStreamCaptureMode, 10010) X(GraphInstantiateWithFlags, 11040)                       \
  X(GraphDestroy, 10000) X(GraphExecDestroy, 10000) X(GraphLaunch, 10000)                             \
  X(EventCreate, 2000) X(EventDestroy, 4000) X(EventRecord, 2000) X(EventSynchronize, 2000)           \
  X(EventElapsedTime, 2000) X(EventQuery, 2000) X(StreamGetCtx, 9020)                                 \
  X(UserObjectCreate, 11030) X(UserObjectRelease, 11030) X(GraphRetainUserObject, 11030)              \
  X(MemGetAllocationGranularity, 10020) X(MemCreate, 10020) X(MemRelease, 10020) X(MemMap, 10020)     \
  X(MemUnmap, 10020) X(MemAddressReserve, 10020) X(MemAddressFree, 10020) X(MemSetAccess, 10020)
// clang-format on

namespace hotforge::driver {

/// CUdevResource, for the SMs of a context. Older headers lack it, or its last field.
struct SmResource {
  static constexpr int kType = 1;

  int type;
  std::array<unsigned char, 92> internal;
  unsigned sms;
  unsigned least_partition;
  /// The SMs that are sure to be in one cluster's reach. Drivers before CUDA 13 do not say.
  unsigned coscheduled;
  std::array<unsigned char, 60> spare;
};

#if CUDA_VERSION >= 13000
static_assert(sizeof(SmResource) >= sizeof(CUdevResource) && SmResource::kType == CU_DEV_RESOURCE_TYPE_SM &&
              offsetof(SmResource, coscheduled) == offsetof(CUdevResource, sm.smCoscheduledAlignment));
#endif

/// Members drop the "cu" prefix, since many of the full names are macros.
struct Api {
#define HOTFORGE_MEMBER(name, version) PFN_cu##name##_v##version name = nullptr;
  HOTFORGE_DRIVER_CALLS(HOTFORGE_MEMBER)
#undef HOTFORGE_MEMBER
  /// Null before CUDA 12.4, where finding a function also loads it.
  CUresult (*FuncLoad)(CUfunction) = nullptr;
  /// Null before CUDA 12.4, which brought green contexts.
  CUresult (*CtxGetDevResource)(CUcontext, SmResource*, int type) = nullptr;
};

/// Loads and starts the driver on first use. Throws ErrorKind::unavailable.
const Api& cu();

/// "CUDA_ERROR_OUT_OF_MEMORY (out of memory)"
std::string explain(CUresult result);

[[noreturn]] void throw_result(CUresult result, const char* call);

inline void check(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) [[unlikely]] {
    throw_result(result, call);
  }
}

/// As check(), with an error that says how much memory is free.
void check_allocation(CUresult result, const char* call, std::size_t bytes);

#define HOTFORGE_CU(name, ...) check(cu().name(__VA_ARGS__), "cu" #name)

/// What every call but a launch runs under: a current context, and no veto from a capture on another stream.
struct CallScope {
  const Context& context = Context::current();
  ContextScope entered{context};
  RelaxedCapture relaxed;
};

/// For destructors, which may run after the driver has shut down, a kernel has ruined the context, or a reset
/// has given its handles to others.
template <class Release>
void release_in(const Context& context, const Release& release) noexcept {
  try {
    if (!context.exists()) return;
    const ContextScope entered(context);
    const RelaxedCapture relaxed;
    release();
  } catch (const Error&) {
    // The resource went with its context.
  }
}

}  // namespace hotforge::driver
