#include "driver/kernel.h"

#include "base/error.h"
#include "driver/api.h"

namespace hotforge::driver {

void Kernel::launch_with(const Grid& grid, Stream stream, const void* const* parameters) const {
  auto** const values = const_cast<void**>(parameters);
  const auto [threads_y, threads_z] = grid.threads_yz;
  const auto [cluster_y, cluster_z] = grid.cluster_yz;
  const unsigned cluster = grid.cluster * cluster_y * cluster_z;
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (cluster != 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {grid.cluster, cluster_y, cluster_z};
  }
  if (grid.programmatic && can_overlap_) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const auto [x, y, z] = grid.blocks;
  const auto shared = static_cast<unsigned>(shared_bytes_);
  const CUlaunchConfig config{x,         y,      z,      grid.threads,      threads_y,
                              threads_z, shared, stream, attributes.data(), count};
  const CUresult result = count != 0 ? cu().LaunchKernelEx(&config, handle_, values, nullptr)
                                     : cu().LaunchKernel(handle_, x, y, z, grid.threads, threads_y, threads_z,
                                                         shared, stream, values, nullptr);
  if (result != CUDA_SUCCESS) [[unlikely]] {
    fail(ErrorKind::cuda,
         "a launch of {} x {} x {} blocks of {} threads (clusters of {}, {} bytes of shared memory) failed: "
         "{}{}",
         x, y, z, grid.threads * threads_y * threads_z, cluster, shared, explain(result),
         result == CUDA_ERROR_INVALID_HANDLE ? "; pass a stream of the device that holds the tensors"
         : result == CUDA_ERROR_INVALID_CLUSTER_SIZE
             ? "; prepare the plan while the stream's green context is current"
             : "");
  }
}

int Kernel::blocks_per_sm(int threads) const {
  const CallScope scope;
  int blocks = 0;
  HOTFORGE_CU(OccupancyMaxActiveBlocksPerMultiprocessor, &blocks, handle_, threads, shared_bytes_);
  return blocks;
}

Module::Module(std::string_view cubin, std::string_view compiler, const std::string& ptx) {
  const CallScope scope;
  context_ = &scope.context;
  const bool emulated = context_->gpu.emulated;
  if (emulated && ptx.empty()) {
    fail(ErrorKind::not_cached,
         "HOTFORGE_EMULATE needs a kernel's PTX, and this one came from a cache exported without it; "
         "leave that file out");
  }
  const CUresult result = cu().ModuleLoadData(&handle_, emulated ? ptx.c_str() : cubin.data());
  if (result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU ||
      result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
    fail(ErrorKind::unavailable,
         "the driver, which supports CUDA {0}, cannot load a kernel that NVRTC{1}{2} built for the {3}: {4}; "
         "update the driver, or compile with an NVRTC no newer than {0}",
         status().version, compiler.empty() ? "" : " ", compiler, context_->gpu.model, explain(result));
  }
  check(result, "cuModuleLoadData");
  symbols_ = read_symbols(cubin);
}

Module::~Module() {
  release_in(*context_, [&] { cu().ModuleUnload(handle_); });
}

Kernel Module::kernel(const char* name, int shared_bytes) const {
  const ContextScope entered(*context_);
  const RelaxedCapture relaxed;
  CUfunction function = nullptr;
  if (const CUresult result = cu().ModuleGetFunction(&function, handle_, name); result != CUDA_SUCCESS) {
    throw_result(result, fmt::format("loading the kernel {}", name).c_str());
  }
  // Lazy loading would otherwise finish in the first launch, and may wait for the device there.
  if (cu().FuncLoad != nullptr) HOTFORGE_CU(FuncLoad, function);

  const Gpu& gpu = context_->gpu;
  // An emulated GPU's limit is not the driver's.
  const CUresult result =
      shared_bytes > gpu.shared_bytes
          ? CUDA_ERROR_INVALID_VALUE
          : cu().FuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
  if (result != CUDA_SUCCESS) {
    fail(ErrorKind::cuda,
         "the kernel {} asks for {} bytes of dynamic shared memory, and the {} gives a block {} in all: {}",
         name, shared_bytes, gpu.model, gpu.shared_bytes, explain(result));
  }
  // Allows clusters of more than 8 blocks.
  if (gpu.arch >= 90)
    HOTFORGE_CU(FuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  return {function, shared_bytes, gpu.arch >= 90};
}

}  // namespace hotforge::driver
