// The entry points. Each has the name of the driver's, without "cu", and throws where that returns an error.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "driver/api.h"
#include "tests/fake_driver/state.h"

namespace hotforge::fake {
namespace {

constexpr std::size_t kTouchedBytes = 128 << 10;

std::string variable(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

int version() { return std::stoi(variable("FAKE_CUDA_VERSION", "13000")); }
std::size_t capacity() { return std::stoull(variable("FAKE_CUDA_MEMORY", "85899345920")); }

// Devices and contexts

void Init(unsigned /*flags*/) {
  std::istringstream names(variable("FAKE_CUDA_GPUS", "h100,h100"));
  for (std::string name; state.process == 0 && std::getline(names, name, ',');) {
    CUctx_st& context = state.contexts.emplace_back(static_cast<int>(state.contexts.size()), known_gpu(name));
    context.default_stream = {&context, ++state.last_id};
  }
  state.process = getpid();
  require(!state.contexts.empty(), CUDA_ERROR_NO_DEVICE);
}

void GetErrorName(CUresult result, const char** name) {
  switch (result) {
#define HOTFORGE_NAME(error) \
  case error: *name = #error; return;
    HOTFORGE_NAME(CUDA_ERROR_INVALID_VALUE)
    HOTFORGE_NAME(CUDA_ERROR_OUT_OF_MEMORY)
    HOTFORGE_NAME(CUDA_ERROR_NOT_INITIALIZED)
    HOTFORGE_NAME(CUDA_ERROR_NO_DEVICE)
    HOTFORGE_NAME(CUDA_ERROR_INVALID_IMAGE)
    HOTFORGE_NAME(CUDA_ERROR_INVALID_CONTEXT)
    HOTFORGE_NAME(CUDA_ERROR_INVALID_HANDLE)
    HOTFORGE_NAME(CUDA_ERROR_NO_BINARY_FOR_GPU)
    HOTFORGE_NAME(CUDA_ERROR_NOT_FOUND)
    HOTFORGE_NAME(CUDA_ERROR_INVALID_CLUSTER_SIZE)
    HOTFORGE_NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    HOTFORGE_NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    HOTFORGE_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
#undef HOTFORGE_NAME
    default: require(false);
  }
}

void GetErrorString(CUresult /*result*/, const char** text) { *text = "from the fake driver"; }

void DeviceGetCount(int* count) { *count = static_cast<int>(state.contexts.size()); }

void DeviceGet(CUdevice* device, int ordinal) {
  require(static_cast<std::size_t>(ordinal) < state.contexts.size(), CUDA_ERROR_INVALID_DEVICE);
  *device = ordinal;
}

void DeviceGetName(char* name, int size, CUdevice device) {
  name[state.contexts.at(device).gpu.model.copy(name, size - 1)] = '\0';
}

void DeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  const Gpu& gpu = state.contexts.at(device).gpu;
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpu.arch / 10; return;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpu.arch % 10; return;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpu.sms; return;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = gpu.shared_bytes; return;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      *value = std::stoi(variable("FAKE_CUDA_MAPPING", "1"));
      return;
    default: require(false);
  }
}

void DevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &state.contexts.at(device);
  (*context)->destroyed = false;
}

void CtxGetCurrent(CUcontext* context) { *context = context_stack.empty() ? nullptr : context_stack.back(); }

void CtxGetId(CUcontext context, unsigned long long* id) {
  require(!context->destroyed, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  *id = context->default_stream.id;
}

void CtxGetDevResource(CUcontext context, driver::SmResource* resource, int /*type*/) {
  resource->sms = context->gpu.sms;
  resource->coscheduled = std::min(context->gpu.cluster_blocks, 8);
}

void CtxGetDevice(CUdevice* device) { *device = current().device; }
void CtxPushCurrent(CUcontext context) { context_stack.push_back(context); }

void CtxPopCurrent(CUcontext* context) {
  require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  *context = context_stack.back();
  context_stack.pop_back();
}

// Memory

const Allocation* holder(CUdeviceptr address, std::size_t bytes) {
  const auto found = state.allocations.lower_bound(address);
  if (found == state.allocations.end() || address + bytes > found->first + found->second.bytes)
    return nullptr;
  return &found->second;
}

unsigned char* memory(CUdeviceptr address, std::size_t bytes) {
  require(holder(address, bytes) != nullptr);
  return reinterpret_cast<unsigned char*>(address);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the driver's signature.
void PointerGetAttributes(unsigned count, CUpointer_attribute* which, void** answers, CUdeviceptr address) {
  const Allocation* allocation = holder(address, 1);
  for (unsigned i = 0; i < count; ++i) {
    int& answer = *static_cast<int*>(answers[i]);
    answer = 0;
    if (allocation == nullptr) continue;
    answer =
        which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : allocation->context->device;
  }
}

void MemGetInfo(std::size_t* free, std::size_t* total) {
  *total = capacity();
  *free = *total - std::min(*total, current_device().bytes_in_use);
}

void allocate(CUdeviceptr* address, std::size_t bytes) {
  CUctx_st& context = current_device();
  require(bytes <= capacity() && context.bytes_in_use + bytes <= capacity(), CUDA_ERROR_OUT_OF_MEMORY);
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(data != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  // New memory holds anything.
  std::memset(data, 0xA5, std::min<std::size_t>(bytes, 64));
  *address = reinterpret_cast<CUdeviceptr>(data);
  state.allocations[*address] = {bytes, &context};
  context.bytes_in_use += bytes;
  ++state.record.allocations;
}

void MemAlloc(CUdeviceptr* address, std::size_t bytes) {
  obey_captures();
  allocate(address, bytes);
}

CUctx_st& release(CUdeviceptr address) {
  state.record.stale_releases += state.allocations.contains(address) ? 0 : 1;
  require(state.allocations.contains(address));
  const Allocation allocation = state.allocations.extract(address).mapped();
  munmap(reinterpret_cast<void*>(address), allocation.bytes);
  allocation.context->bytes_in_use -= allocation.bytes;
  return *allocation.context;
}

void MemFree(CUdeviceptr address) {
  obey_captures();
  wait_for(release(address));
}

// A mapping's memory comes with its addresses, and goes when it is unmapped.

void MemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* /*kind*/,
                                 CUmemAllocationGranularity_flags /*flags*/) {
  *bytes = 2 << 20;
}

void MemCreate(CUmemGenericAllocationHandle* /*memory*/, std::size_t bytes,
               const CUmemAllocationProp* /*kind*/, unsigned long long /*flags*/) {
  require(bytes % (2 << 20) == 0);
}

void MemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                       CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  allocate(address, bytes);
}

void MemMap(CUdeviceptr address, std::size_t /*bytes*/, std::size_t /*offset*/,
            CUmemGenericAllocationHandle /*memory*/, unsigned long long /*flags*/) {
  state.allocations.at(address).mapped = true;
}

void MemSetAccess(CUdeviceptr /*address*/, std::size_t /*bytes*/, const CUmemAccessDesc* /*access*/,
                  std::size_t /*count*/) {}
void MemRelease(CUmemGenericAllocationHandle /*memory*/) {}
void MemUnmap(CUdeviceptr address, std::size_t /*bytes*/) { release(address); }
void MemAddressFree(CUdeviceptr /*address*/, std::size_t /*bytes*/) {}

void MemsetD8Async(CUdeviceptr address, unsigned char value, std::size_t bytes, CUstream handle) {
  submit(handle, [=](CUstream_st& stream) {
    unsigned char* const data = stream.last_memset = memory(address, bytes);
    const std::size_t edge = std::min(bytes, kTouchedBytes);
    for (const std::size_t start : {std::size_t{0}, bytes - edge}) std::memset(data + start, value, edge);
  });
}

void MemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  submit(stream, [=](CUstream_st&) {
    const std::size_t edge = std::min(bytes, kTouchedBytes);
    for (const std::size_t start : {std::size_t{0}, bytes - edge}) {
      std::memcpy(memory(to, bytes) + start, memory(from, bytes) + start, edge);
    }
  });
}

void MemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  submit(stream, [=](CUstream_st&) { std::memcpy(memory(to, bytes), from, bytes); });
}

void MemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  submit(stream, [=](CUstream_st&) { std::memcpy(to, memory(from, bytes), bytes); });
}

// Kernels

void ModuleLoadData(CUmodule* module, const void* image) {
  CUctx_st& context = current();
  std::optional<Cubin> cubin = read_cubin(image);
  const bool ptx = !cubin;
  if (ptx) cubin = read_ptx(static_cast<const char*>(image));
  require(cubin && version() / 1000 >= cubin->cuda, CUDA_ERROR_INVALID_IMAGE);
  require(ptx ? cubin->arch <= context.gpu.arch : cubin->arch == context.gpu.arch,
          CUDA_ERROR_NO_BINARY_FOR_GPU);
  *module = new CUmod_st{&context, context.default_stream.id, std::move(*cubin)};
  ++state.record.modules_loaded;
}

void ModuleUnload(CUmodule module) {
  state.record.stale_releases += module->context_id == module->context->default_stream.id ? 0 : 1;
  ++state.record.modules_unloaded;
  delete module;
}

void ModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  require(module->cubin.entry_points.contains(name), CUDA_ERROR_NOT_FOUND);
  *function = &module->functions.try_emplace(name, module, name).first->second;
  (*function)->script = "100";
  std::istringstream pairs(variable("FAKE_CUDA_KERNELS", ""));
  for (std::string kernel, what; std::getline(pairs >> std::ws, kernel, '=') && pairs >> what;) {
    if (kernel == name || kernel == module->cubin.hash) (*function)->script = what;
  }
}

void FuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
  require(value >= 0 && value <= function->module->context->gpu.shared_bytes);
  function->shared_bytes = value;
}

void OccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction /*function*/, int threads,
                                               std::size_t shared_bytes) {
  *blocks = std::min({32, 2048 / threads, current().gpu.blocks_that_fit(static_cast<int>(shared_bytes))});
}

void run(const std::string& script, CUstream_st& stream) {
  stream.context->ruined |= script == "fault";
  stream.context->hung |= script == "hang";
  if (script == "wrong" && holder(reinterpret_cast<CUdeviceptr>(stream.last_memset), 1) != nullptr) {
    *stream.last_memset = 0x5A;
  }
  stream.clock_us += std::isdigit(script[0]) != 0 ? std::stod(script) : 1;
}

void LaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params, void** /*extra*/) {
  const CUctx_st& context = current();
  const CUmod_st& module = *function->module;
  const CUctx_st& runner = *stream_of(config->hStream).context;
  require(module.context == &context && module.context_id == context.default_stream.id &&
              runner.device == context.device,
          CUDA_ERROR_INVALID_HANDLE);
  driver::Grid grid{{config->gridDimX, config->gridDimY, config->gridDimZ}, config->blockDimX};
  grid.threads_yz = {config->blockDimY, config->blockDimZ};
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    require(context.gpu.arch >= 90);
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      grid.cluster = attribute.value.clusterDim.x;
      grid.cluster_yz = {attribute.value.clusterDim.y, attribute.value.clusterDim.z};
    }
    grid.programmatic |= attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  }
  const auto within = [](unsigned value, unsigned most) { return value >= 1 && value <= most; };
  require(within(grid.blocks[0], INT32_MAX) && within(grid.blocks[1], 65535) &&
          within(grid.blocks[2], 65535));
  const unsigned cluster = grid.cluster * grid.cluster_yz[0] * grid.cluster_yz[1];
  require(within(grid.threads * grid.threads_yz[0] * grid.threads_yz[1], 1024) && within(cluster, 16));
  require(grid.blocks[0] % grid.cluster == 0 && grid.blocks[1] % grid.cluster_yz[0] == 0 &&
          grid.blocks[2] % grid.cluster_yz[1] == 0);
  require(static_cast<int>(cluster) <= runner.gpu.cluster_blocks, CUDA_ERROR_INVALID_CLUSTER_SIZE);
  require(config->sharedMemBytes <= function->shared_bytes);

  submit(config->hStream, [script = function->script](CUstream_st& stream) { run(script, stream); });
  Launch& launch = state.record.launches.emplace_back(Launch{
      function->name, module.cubin.hash, context.device, config->hStream, grid, config->sharedMemBytes});
  for (const auto& [index, bytes] : module.cubin.entry_points.at(function->name))
    launch.params.emplace_back(static_cast<const char*>(params[index]), bytes);
}

void LaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                  unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream stream,
                  void** params, void** extra) {
  const CUlaunchConfig config{x, y, z, threads_x, threads_y, threads_z, shared_bytes, stream};
  LaunchKernelEx(&config, function, params, extra);
}

void TensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                          const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                          const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                          CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                          CUtensorMapFloatOOBfill /*fill*/) {
  require(current().gpu.arch >= 90, CUDA_ERROR_NOT_SUPPORTED);
  require(is_valid_map(map, type, rank, base, dims, strides, box, swizzle));
  // Bit 85 is set whatever the tensor's size.
  *map = {{reinterpret_cast<cuuint64_t>(base), 1 << 21, dims[rank - 1], type, swizzle}};
  for (cuuint32_t i = 0; i < rank; ++i) {
    map->opaque[5 + 2 * i] = dims[i] << 9 | box[i];
    map->opaque[6 + 2 * i] = i > 0 ? strides[i - 1] : 0;
  }
}

// Streams, graphs and events

void StreamCreate(CUstream* stream, unsigned /*flags*/) {
  *stream = new CUstream_st{&current(), ++state.last_id};
}

void StreamDestroy(CUstream stream) {
  state.capturing.erase(stream);
  delete stream;
}

void StreamSynchronize(CUstream stream) {
  forbid_capture(stream_of(stream));
  wait_for(*stream_of(stream).context);
}

void StreamGetId(CUstream stream, unsigned long long* id) {
  forbid_capture(stream_of(stream));
  *id = stream_of(stream).id;
}

void StreamGetCtx(CUstream stream, CUcontext* context) { *context = stream_of(stream).context; }

void StreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  require(stream != nullptr && !stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  stream->capture = {{}, ++state.last_id, mode};
  state.capturing.insert(stream);
}

void StreamEndCapture(CUstream stream, CUgraph* graph) {
  require(state.capturing.erase(stream) == 1);
  Capture capture = *std::exchange(stream->capture, std::nullopt);
  require(!capture.spoilt, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  *graph = new CUgraph_st(std::move(capture));
}

void StreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                          const CUgraphNode** /*dependencies*/, std::size_t* /*count*/) {
  std::optional<Capture>& capture = stream_of(stream).capture;
  *status = !capture          ? CU_STREAM_CAPTURE_STATUS_NONE
            : capture->spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                              : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (capture && id != nullptr) *id = capture->id;
  if (capture && graph != nullptr) *graph = &*capture;
}

void UserObjectCreate(CUuserObject* object, void* given, CUhostFn destroy, unsigned /*count*/,
                      unsigned /*flags*/) {
  *object = new CUuserObject_st{{given, destroy}};
}

void UserObjectRelease(CUuserObject object, unsigned /*count*/) { delete object; }

void GraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  require(flags == CU_GRAPH_USER_OBJECT_MOVE);
  graph->objects.push_back(object->owner);
  UserObjectRelease(object, count);
}

void ThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { std::swap(*mode, thread_mode); }

void GraphInstantiateWithFlags(CUgraphExec* replay, CUgraph graph, unsigned long long /*flags*/) {
  *replay = new CUgraphExec_st{*graph};
}

void GraphDestroy(CUgraph graph) { delete graph; }
void GraphExecDestroy(CUgraphExec replay) { delete replay; }

void GraphLaunch(CUgraphExec replay, CUstream handle) {
  CUstream_st& stream = stream_of(handle);
  forbid_capture(stream);
  for (const Node& node : replay->nodes) node(stream);
}

void EventCreate(CUevent* event, unsigned /*flags*/) { *event = new CUevent_st{&current()}; }
void EventDestroy(CUevent event) { delete event; }
void EventSynchronize(CUevent /*event*/) { wait_for(current()); }

void EventQuery(CUevent event) {
  obey_captures();
  ++state.record.event_queries;
  require(!event->held || !state.holding, CUDA_ERROR_NOT_READY);
}

void EventRecord(CUevent event, CUstream handle) {
  require(event->context == stream_of(handle).context, CUDA_ERROR_INVALID_HANDLE);
  event->held = state.holding;
  submit(handle, [=](CUstream_st& stream) { event->time_us = stream.clock_us; });
}

void EventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  *milliseconds = static_cast<float>((stop->time_us - start->time_us) / 1000);
}

template <auto kBody, class... Arguments>
CUresult entry_point(Arguments... arguments) {
  const std::lock_guard lock(state.mutex);
  try {
    // The real driver does not survive a fork either.
    const bool names_errors = (std::is_same_v<Arguments, const char**> || ...);
    require(names_errors || state.process == 0 || state.process == getpid(), CUDA_ERROR_NOT_INITIALIZED);
    kBody(arguments...);
    return CUDA_SUCCESS;
  } catch (const CUresult& result) {
    return result;
  }
}

}  // namespace

Record record() {
  const std::lock_guard lock(state.mutex);
  Record result = state.record;
  result.started = state.process != 0;
  for (const CUctx_st& context : state.contexts) result.bytes_in_use += context.bytes_in_use;
  return result;
}

void reset() {
  const std::lock_guard lock(state.mutex);
  state.record = {};
  for (CUctx_st& context : state.contexts) context.ruined = context.hung = false;
}

void reset_device(int device) {
  const std::lock_guard lock(state.mutex);
  CUctx_st& context = state.contexts.at(device);
  for (const auto& [address, allocation] : std::map(state.allocations)) {
    if (allocation.context == &context && !allocation.mapped) release(address);
  }
  context.default_stream.id = ++state.last_id;
  context.destroyed = true;
}

Stream green_stream(int sms, int cluster_blocks) {
  const std::lock_guard lock(state.mutex);
  CUctx_st& context = state.green_contexts.emplace_back(0, state.contexts.at(0).gpu);
  context.gpu.sms = sms;
  context.gpu.cluster_blocks = cluster_blocks;
  context.default_stream = {&context, ++state.last_id};
  return &context.default_stream;
}

void hold_events(bool hold) {
  const std::lock_guard lock(state.mutex);
  state.holding = hold;
}

}  // namespace hotforge::fake

extern "C" HOTFORGE_API CUresult cuDriverGetVersion(int* version) {
  *version = hotforge::fake::version();
  return CUDA_SUCCESS;
}

extern "C" HOTFORGE_API CUresult cuGetProcAddress_v2(const char* symbol, void** address, int /*version*/,
                                                     cuuint64_t /*flags*/,
                                                     CUdriverProcAddressQueryResult* /*status*/) {
  using namespace hotforge::fake;
  *address = nullptr;
#define HOTFORGE_OFFER(name, version)                              \
  if (std::string_view(symbol) == "cu" #name) {                    \
    const PFN_cu##name##_v##version function = &entry_point<name>; \
    *address = reinterpret_cast<void*>(function);                  \
  }
  HOTFORGE_DRIVER_CALLS(HOTFORGE_OFFER)
#undef HOTFORGE_OFFER
  if (std::string_view(symbol) == "cuCtxGetDevResource") {
    const decltype(hotforge::driver::Api::CtxGetDevResource) function = &entry_point<CtxGetDevResource>;
    *address = reinterpret_cast<void*>(function);
  }
  return *address != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
