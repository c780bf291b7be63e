#include "jit/nvrtc.h"

#include <fmt/core.h>

#include <memory>

#include "base/log.h"
#include "jit/nvrtc_choice.h"

namespace hotforge::jit {

Compiled run_nvrtc(const Invocation& invocation, int cuda) {
  const std::string_view architecture = invocation.flags.front();
  const NvrtcLibrary& nvrtc = choose_nvrtc(cuda, architecture.substr(architecture.find('=') + 1));
  nvrtcProgram program = nullptr;
  nvrtc.check(nvrtc.create(&program, invocation.text, invocation.file_name.c_str(),
                           static_cast<int>(invocation.header_names.size()), invocation.header_texts.data(),
                           invocation.header_names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.destroy)> owner(&program, nvrtc.destroy);

  std::vector<const char*> flags;
  flags.reserve(invocation.flags.size() + 1);
  for (const std::string& flag : invocation.flags) flags.push_back(flag.c_str());
  // NVRTC's own disk cache would write beside ours, and start the driver. It does not change the output, so
  // it is not in the key.
  if (nvrtc.version >= std::pair(12, 9)) flags.push_back("--no-cache");
  const nvrtcResult result = nvrtc.compile(program, static_cast<int>(flags.size()), flags.data());

  Compiled compiled{.log = nvrtc.read_text(program, nvrtc.log), .compiler = nvrtc.info.version};
  if (result == NVRTC_ERROR_COMPILATION) return compiled;
  nvrtc.check(result, compiled.log);
  compiled.cubin = nvrtc.read(program, nvrtc.cubin);
  compiled.ptx = nvrtc.read_text(program, nvrtc.ptx);
  return compiled;
}

void warn_if_serialised(std::string_view compile_log, std::string_view version) {
  for (const Resources& kernel : read_report(compile_log).kernels) {
    if (kernel.serialised.empty()) continue;
    log::warn_once(
        fmt::format("{} is slower than it should be, as NVRTC {} compiled it with the note {}. Tune it with "
                    "`hotforge prewarm`, or compile it into a new cache with a later NVRTC",
                    kernel.name, version, kernel.serialised));
  }
}

}  // namespace hotforge::jit
