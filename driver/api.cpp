#include "driver/api.h"

#include <dlfcn.h>

#include "base/error.h"

namespace hotforge::driver {
namespace {

constexpr int kOldestVersion = 12000;

struct Library {
  Api api;
  int version = 0;
  /// Empty if the driver started.
  std::string fault;
};

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string explain(const Api& api, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api.GetErrorName(result, &name) != CUDA_SUCCESS || api.GetErrorString(result, &text) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, text);
}

/// Returns what went wrong, if anything did.
std::string start(Library& library) {
  void* handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return fmt::format("no NVIDIA driver was found ({}); install one, or give this container the GPU",
                       dlerror());
  }
  const auto get_version =
      reinterpret_cast<PFN_cuDriverGetVersion_v2020>(dlsym(handle, "cuDriverGetVersion"));
  const auto get_address =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(handle, "cuGetProcAddress_v2"));
  if (get_version == nullptr || get_version(&library.version) != CUDA_SUCCESS) {
    return "libcuda.so.1 is a stub; take its folder out of LD_LIBRARY_PATH, and install an NVIDIA driver";
  }
  if (library.version < kOldestVersion || get_address == nullptr) {
    return fmt::format("the NVIDIA driver supports CUDA {}; update it to one that supports {} or later",
                       version_text(library.version), version_text(kOldestVersion));
  }

  const auto find = [&]<class Function>(Function& function, const char* name, int version) {
    void* address = nullptr;
    get_address(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    function = reinterpret_cast<Function>(address);
    return address != nullptr;
  };
  Api& api = library.api;
  const char* missing = nullptr;
  const auto require = [&](auto& function, const char* name, int version) {
    if (!find(function, name, version)) missing = name;
  };
#define HOTFORGE_REQUIRE(name, version) require(api.name, "cu" #name, version);
  HOTFORGE_DRIVER_CALLS(HOTFORGE_REQUIRE)
#undef HOTFORGE_REQUIRE
  if (missing != nullptr) return fmt::format("the NVIDIA driver lacks {}; update it", missing);
  if (library.version >= 12040) {
    find(api.FuncLoad, "cuFuncLoad", 12040);
    find(api.CtxGetDevResource, "cuCtxGetDevResource", 12040);
  }

  const CUresult result = api.Init(0);
  if (result == CUDA_SUCCESS) return {};
  return fmt::format("the NVIDIA driver did not start: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES",
                     explain(api, result));
}

const Library& library() {
  // Never destroyed: other static objects may release GPU resources while the process exits.
  static const Library* const loaded = [] {
    auto* fresh = new Library;
    fresh->fault = start(*fresh);
    return fresh;
  }();
  return *loaded;
}

}  // namespace

const Api& cu() {
  const Library& loaded = library();
  if (!loaded.fault.empty()) [[unlikely]] {
    throw Error(ErrorKind::unavailable, loaded.fault);
  }
  return loaded.api;
}

Status status() {
  const Library& loaded = library();
  return {loaded.version != 0 ? version_text(loaded.version) : "", loaded.fault, loaded.version};
}

std::string explain(CUresult result) { return explain(cu(), result); }

void throw_result(CUresult result, const char* call) {
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::out_of_memory : ErrorKind::cuda, "{} failed: {}", call,
       explain(result));
}

}  // namespace hotforge::driver
