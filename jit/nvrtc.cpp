#include "jit/nvrtc.h"

#include <dlfcn.h>
#include <link.h>
#include <nvrtc.h>

#include <cstdlib>
#include <memory>
#include <mutex>

#include "base/error.h"
#include "jit/nvrtc_search.h"
#include "jit/toolkit.h"

namespace hotforge::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kInstall =
    "Install it with `pip install nvidia-cuda-nvrtc` or conda-forge's cuda-nvrtc, or set HOTFORGE_NVRTC to "
    "the folder that holds libnvrtc.so.13";

void* open_library(const fs::path& file) { return dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL); }

// An empty folder stands for the dynamic loader's own path.
void* open_in(const fs::path& folder) {
  for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    if (void* library = open_library(folder / name)) return library;
  }
  return nullptr;
}

void* open_nvrtc() {
  if (const char* chosen = std::getenv("HOTFORGE_NVRTC"); chosen != nullptr && *chosen != '\0') {
    std::error_code ignored;
    const fs::path path = fs::absolute(chosen, ignored);
    const bool folder = fs::is_directory(path, ignored);
    if (void* library = folder ? open_in(path) : open_library(path)) return library;
    fail(ErrorKind::unavailable, "compiling needs NVRTC, and HOTFORGE_NVRTC is \"{}\" ({}). {}", chosen,
         folder ? "no libnvrtc.so.13 or libnvrtc.so.12 there loads" : dlerror(), kInstall);
  }
  std::string tried;
  for (const fs::path& folder : nvrtc_folders()) {
    if (void* library = open_in(folder)) return library;
    tried += folder.string() + ", ";
  }
  if (void* library = open_in({})) return library;
  fail(ErrorKind::unavailable, "compiling needs NVRTC, which is not in {}or on the loader's path. {}", tried,
       kInstall);
}

// Never unloaded.
class Nvrtc {
 public:
  // A failed load is tried again on the next call, as a hint may have come since.
  static const Nvrtc& get() {
    static std::mutex mutex;
    static const Nvrtc* loaded = nullptr;
    const std::lock_guard lock(mutex);
    if (loaded == nullptr) loaded = new Nvrtc(open_nvrtc());
    return *loaded;
  }

  NvrtcInfo info;
  bool has_own_cache = false;
  decltype(&nvrtcGetErrorString) error_string = nullptr;
  decltype(&nvrtcCreateProgram) create = nullptr;
  decltype(&nvrtcDestroyProgram) destroy = nullptr;
  decltype(&nvrtcCompileProgram) compile = nullptr;

  struct Output {
    decltype(&nvrtcGetPTXSize) size = nullptr;
    decltype(&nvrtcGetPTX) copy = nullptr;
  };
  Output cubin, ptx, log;

  void check(nvrtcResult result, std::string_view log_text = {}) const {
    if (result == NVRTC_SUCCESS) return;
    fail(ErrorKind::unavailable, "NVRTC {} at {} failed with {}\n{}", info.version, info.path,
         error_string(result), log_text);
  }

  std::string read(nvrtcProgram program, const Output& output) const {
    std::size_t size = 0;
    check(output.size(program, &size));
    std::string bytes(size, '\0');
    if (size > 0) check(output.copy(program, bytes.data()));
    return bytes;
  }

  std::string read_text(nvrtcProgram program, const Output& output) const {
    std::string text = read(program, output);
    text.erase(text.find_last_not_of('\0') + 1);
    return text;
  }

 private:
  explicit Nvrtc(void* library) {
    link_map* object = nullptr;
    dlinfo(library, RTLD_DI_LINKMAP, &object);
    info.path = fs::path(object->l_name).lexically_normal();
    const auto bind = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(library, name));
      if (function == nullptr) {
        fail(ErrorKind::unavailable, "{} is not NVRTC, as it has no {}. {}", info.path, name, kInstall);
      }
    };
    decltype(&nvrtcVersion) version = nullptr;
    bind(version, "nvrtcVersion");
    bind(error_string, "nvrtcGetErrorString");
    bind(create, "nvrtcCreateProgram");
    bind(destroy, "nvrtcDestroyProgram");
    bind(compile, "nvrtcCompileProgram");
    bind(cubin.size, "nvrtcGetCUBINSize");
    bind(cubin.copy, "nvrtcGetCUBIN");
    bind(ptx.size, "nvrtcGetPTXSize");
    bind(ptx.copy, "nvrtcGetPTX");
    bind(log.size, "nvrtcGetProgramLogSize");
    bind(log.copy, "nvrtcGetProgramLog");

    int major = 0;
    int minor = 0;
    check(version(&major, &minor));
    info.version = fmt::format("{}.{}", major, minor);
    has_own_cache = std::pair(major, minor) >= std::pair(12, 9);
    // NVRTC opens its builtins by bare name and has no run path. A library that is already loaded under that
    // name satisfies it.
    open_library(fs::path(info.path).replace_filename("libnvrtc-builtins.so." + info.version));
  }
};

}  // namespace

NvrtcInfo nvrtc_info(int /*cuda*/, std::string_view /*target*/) { return Nvrtc::get().info; }

Compiled run_nvrtc(const Invocation& invocation, int /*cuda*/) {
  const Nvrtc& nvrtc = Nvrtc::get();
  nvrtcProgram program = nullptr;
  nvrtc.check(nvrtc.create(&program, invocation.text, invocation.file_name.c_str(),
                           static_cast<int>(invocation.header_names.size()), invocation.header_texts.data(),
                           invocation.header_names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.destroy)> owner(&program, nvrtc.destroy);

  std::vector<const char*> flags;
  flags.reserve(invocation.flags.size() + 1);
  for (const std::string& flag : invocation.flags) flags.push_back(flag.c_str());
  // NVRTC's own disk cache would write beside ours. It does not change the output, so it is not in the key.
  if (nvrtc.has_own_cache) flags.push_back("--no-cache");
  const nvrtcResult result = nvrtc.compile(program, static_cast<int>(flags.size()), flags.data());

  Compiled compiled{.log = nvrtc.read_text(program, nvrtc.log), .compiler = nvrtc.info.version};
  if (result == NVRTC_ERROR_COMPILATION) return compiled;
  if (result == NVRTC_ERROR_INVALID_OPTION) {
    fail(ErrorKind::unavailable, "NVRTC {} at {} does not take {} or another option; use NVRTC 13. {}\n{}",
         nvrtc.info.version, nvrtc.info.path, invocation.flags.front(), kInstall, compiled.log);
  }
  nvrtc.check(result, compiled.log);
  compiled.cubin = nvrtc.read(program, nvrtc.cubin);
  compiled.ptx = nvrtc.read_text(program, nvrtc.ptx);
  return compiled;
}

}  // namespace hotforge::jit
