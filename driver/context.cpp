#include "driver/context.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/error.h"
#include "driver/api.h"

namespace hotforge::driver {
namespace {

CUcontext current_handle() {
  CUcontext handle = nullptr;
  HOTFORGE_CU(CtxGetCurrent, &handle);
  return handle;
}

/// Nothing if the context was destroyed.
std::optional<unsigned long long> id_of(CUcontext handle) {
  unsigned long long id = 0;
  return cu().CtxGetId(handle, &id) == CUDA_SUCCESS ? std::optional(id) : std::nullopt;
}

CUdevice device_handle(int device) {
  const int count = device_count();
  CUdevice handle = 0;
  if (cu().DeviceGet(&handle, device) != CUDA_SUCCESS) {
    refuse("device is {}, but this process sees {} GPUs, counted from 0; check CUDA_VISIBLE_DEVICES", device,
           count);
  }
  return handle;
}

/// A green context has only some of the SMs, which may be too far apart for large clusters.
void narrow_to_context(CUcontext handle, Gpu& gpu) {
  SmResource share{};
  if (cu().CtxGetDevResource == nullptr ||
      cu().CtxGetDevResource(handle, &share, SmResource::kType) != CUDA_SUCCESS ||
      static_cast<int>(share.sms) >= gpu.sms || share.sms == 0) {
    return;
  }
  gpu.sms = static_cast<int>(share.sms);
  // SMs are always handed out in pairs.
  if (gpu.arch >= 90)
    gpu.cluster_blocks = gpu.cuda >= 13000 ? std::max(static_cast<int>(share.coscheduled), 2) : 2;
}

const Context& register_context(CUcontext handle, unsigned long long id) {
  static std::mutex mutex;
  static auto* const contexts = new std::map<unsigned long long, Context>;
  const std::lock_guard lock(mutex);
  if (const auto found = contexts->find(id); found != contexts->end()) return found->second;

  Context context;
  context.handle = handle;
  context.id = id;
  const ContextScope entered(context);
  HOTFORGE_CU(CtxGetDevice, &context.device);
  context.gpu = describe_device(context.device);
  narrow_to_context(handle, context.gpu);
  return contexts->emplace(id, context).first->second;
}

/// Contexts go by id, as a handle is reused after its context is destroyed or its device is reset.
/// Null for no context, or a destroyed one.
const Context* context_of(CUcontext handle) {
  struct Recent {
    unsigned long long id;
    const Context* context;
  };
  thread_local std::array<Recent, 16> recents{};

  const std::optional<unsigned long long> id = handle != nullptr ? id_of(handle) : std::nullopt;
  if (!id) return nullptr;
  Recent& recent = recents[*id % recents.size()];
  if (recent.context == nullptr || recent.id != *id) recent = {*id, &register_context(handle, *id)};
  return recent.context;
}

/// Retained for good, since loaded kernels live in it. After a reset, retaining it again makes a new one.
const Context& primary_context(int device) {
  static auto* const handles = new std::vector<std::atomic<CUcontext>>(device_count());
  CUcontext handle = static_cast<std::size_t>(device) < handles->size() ? (*handles)[device].load() : nullptr;
  if (const Context* context = context_of(handle)) return *context;
  const CUdevice owner = device_handle(device);
  const RelaxedCapture relaxed;
  HOTFORGE_CU(DevicePrimaryCtxRetain, &handle, owner);
  (*handles)[device] = handle;
  unsigned long long id = 0;
  HOTFORGE_CU(CtxGetId, handle, &id);
  return register_context(handle, id);
}

}  // namespace

int device_count() {
  int count = 0;
  return status().fault.empty() && cu().DeviceGetCount(&count) == CUDA_SUCCESS ? count : 0;
}

Gpu describe_device(int device) {
  const CUdevice handle = device_handle(device);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    HOTFORGE_CU(DeviceGetAttribute, &value, which, handle);
    return value;
  };
  std::array<char, 256> name{};
  HOTFORGE_CU(DeviceGetName, name.data(), static_cast<int>(name.size()) - 1, handle);
  const Gpu gpu{.model = name.data(),
                .arch = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                .sms = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                .cuda = status().cuda};
  const char* const emulated = std::getenv("HOTFORGE_EMULATE");
  return emulated != nullptr && *emulated != '\0' ? emulate(emulated, gpu) : gpu;
}

int device_of(std::string_view name, const void* pointer) {
  // The driver answers with zeros for memory that it does not know, and counts managed memory as a device's.
  unsigned type = 0;
  int device = 0;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 2> answers{&type, &device};
  HOTFORGE_CU(PointerGetAttributes, attributes.size(), attributes.data(), answers.data(),
              reinterpret_cast<CUdeviceptr>(pointer));
  if (type != CU_MEMORYTYPE_DEVICE) {
    refuse("{} points to {}, which is not GPU memory; copy it to the GPU first", name, pointer);
  }
  return device;
}

const Context& Context::current() {
  const Context* context = context_of(current_handle());
  return context != nullptr ? *context : primary_context(0);
}

const Context& Context::for_device(int device) {
  const Context* context = context_of(current_handle());
  return context != nullptr && context->device == device ? *context : primary_context(device);
}

const Context& Context::for_stream(Stream stream) const {
  if (stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) return *this;
  CUcontext owner = nullptr;
  HOTFORGE_CU(StreamGetCtx, stream, &owner);
  if (owner == handle) return *this;
  const Context* other = context_of(owner);
  return other != nullptr && other->device == device ? *other : *this;
}

bool Context::exists() const { return id_of(handle) == id; }

ContextScope::ContextScope(const Context& context) : pushed_(current_handle() != context.handle) {
  if (pushed_) HOTFORGE_CU(CtxPushCurrent, context.handle);
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) cu().CtxPopCurrent(&popped);
}

}  // namespace hotforge::driver
