#include "jit/nvrtc_library.h"

#include <dlfcn.h>
#include <link.h>

#include "base/error.h"

namespace hotforge::jit {

namespace fs = std::filesystem;

std::unique_ptr<NvrtcLibrary> NvrtcLibrary::open(const fs::path& file) {
  void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  return std::unique_ptr<NvrtcLibrary>(handle != nullptr ? new NvrtcLibrary(handle) : nullptr);
}

NvrtcLibrary::NvrtcLibrary(void* handle) : builtins_(nullptr, dlclose), handle_(handle, dlclose) {
  link_map* object = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, &object);
  info.path = fs::path(object->l_name).lexically_normal();
  const auto bind = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr)
      fail(ErrorKind::unavailable, "{} is not NVRTC, as it has no {}", info.path, name);
  };
  decltype(&nvrtcVersion) get_version = nullptr;
  decltype(&nvrtcGetNumSupportedArchs) count_architectures = nullptr;
  decltype(&nvrtcGetSupportedArchs) get_architectures = nullptr;
  bind(get_version, "nvrtcVersion");
  bind(count_architectures, "nvrtcGetNumSupportedArchs");
  bind(get_architectures, "nvrtcGetSupportedArchs");
  bind(error_string_, "nvrtcGetErrorString");
  bind(create, "nvrtcCreateProgram");
  bind(destroy, "nvrtcDestroyProgram");
  bind(compile, "nvrtcCompileProgram");
  bind(cubin.size, "nvrtcGetCUBINSize");
  bind(cubin.copy, "nvrtcGetCUBIN");
  bind(ptx.size, "nvrtcGetPTXSize");
  bind(ptx.copy, "nvrtcGetPTX");
  bind(log.size, "nvrtcGetProgramLogSize");
  bind(log.copy, "nvrtcGetProgramLog");

  check(get_version(&version.first, &version.second));
  info.version = fmt::format("{}.{}", version.first, version.second);
  int count = 0;
  check(count_architectures(&count));
  architectures.resize(count);
  check(get_architectures(architectures.data()));
  // NVRTC opens its builtins by bare name and has no run path. A library that is already loaded under that
  // name satisfies it.
  builtins_.reset(dlopen(fs::path(info.path).replace_filename("libnvrtc-builtins.so." + info.version).c_str(),
                         RTLD_NOW | RTLD_LOCAL));
}

std::string NvrtcLibrary::release() const {
  nvrtcProgram program = nullptr;
  check(create(&program, "", "empty.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(destroy)> owner(&program, destroy);
  check(compile(program, 0, nullptr));
  // "// Cuda compilation tools, release 12.6, V12.6.20"
  const std::string text = read_text(program, ptx);
  const std::size_t start = text.find(", V") + 3;
  return text.substr(start, text.find('\n', start) - start);
}

void NvrtcLibrary::check(nvrtcResult result, std::string_view log_text) const {
  if (result == NVRTC_SUCCESS) return;
  fail(ErrorKind::unavailable, "NVRTC {} at {} failed with {}\n{}", info.version, info.path,
       error_string_(result), log_text);
}

std::string NvrtcLibrary::read(nvrtcProgram program, const Output& output) const {
  std::size_t size = 0;
  check(output.size(program, &size));
  std::string bytes(size, '\0');
  if (size > 0) check(output.copy(program, bytes.data()));
  return bytes;
}

std::string NvrtcLibrary::read_text(nvrtcProgram program, const Output& output) const {
  std::string text = read(program, output);
  text.erase(text.find_last_not_of('\0') + 1);
  return text;
}

}  // namespace hotforge::jit
