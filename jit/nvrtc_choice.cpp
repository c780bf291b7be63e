#include "jit/nvrtc_choice.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "jit/nvrtc_search.h"

namespace hotforge::jit {
namespace {

namespace fs = std::filesystem;

/// Older ones cannot compile the templates.
constexpr std::pair kOldest{12, 3};
/// The first release for the architectures from sm_100 on.
constexpr std::pair kOldestForBlackwell{12, 8};

struct Need {
  int cuda = 0;
  /// 0 for any.
  int arch = 0;

  auto operator<=>(const Need&) const = default;

  /// A driver loads the cubins of its own major version of CUDA, whatever their minor one, and of older ones.
  [[nodiscard]] bool loads(int major) const { return cuda == 0 || major <= cuda / 1000; }
  /// For an unknown driver, CUDA 12 comes first, as its cubins load on all.
  [[nodiscard]] std::array<int, 2> majors() const {
    return cuda >= 13000 ? std::array{13, 12} : std::array{12, 13};
  }
  [[nodiscard]] std::pair<int, int> oldest() const { return arch >= 100 ? kOldestForBlackwell : kOldest; }
};

// Empty if the library suits.
std::string objection(const NvrtcLibrary& nvrtc, const Need& need) {
  if (!need.loads(nvrtc.version.first)) {
    return fmt::format("is too new for the driver, which supports CUDA {}.{}", need.cuda / 1000,
                       need.cuda % 1000 / 10);
  }
  if (nvrtc.version < need.oldest()) return "is too old";
  if (need.arch != 0 && std::ranges::count(nvrtc.architectures, need.arch) == 0)
    return fmt::format("does not know sm_{}", need.arch);
  // These wait for every wgmma where the kernel waits for all but the last, so nothing overlaps the softmax.
  if (need.arch == 90 && (nvrtc.version == std::pair(12, 5) ||
                          (nvrtc.version == std::pair(12, 6) && nvrtc.release() == "12.6.20")))
    return "makes slow kernels for sm_90, which 12.6.68 and later do not";
  return {};
}

// An empty folder stands for the dynamic loader's own path.
std::vector<fs::path> files_in(const std::vector<fs::path>& folders, const Need& need) {
  std::vector<fs::path> files;
  for (const int major : need.majors()) {
    for (const fs::path& folder : folders) files.push_back(folder / fmt::format("libnvrtc.so.{}", major));
  }
  return files;
}

struct Candidates {
  /// Best first.
  std::vector<fs::path> files;
  /// In words.
  std::string where;
};

Candidates candidates_for(const Need& need) {
  if (const char* chosen = std::getenv("HOTFORGE_NVRTC"); chosen != nullptr && *chosen != '\0') {
    std::error_code ignored;
    const fs::path path = fs::absolute(checked_path("HOTFORGE_NVRTC", chosen), ignored);
    return {fs::is_directory(path, ignored) ? files_in({path}, need) : std::vector{path},
            fmt::format("at HOTFORGE_NVRTC, which is \"{}\"", chosen)};
  }
  std::vector<fs::path> folders = nvrtc_folders();
  std::string where = "in ";
  for (const fs::path& folder : folders) where += folder.string() + ", ";
  folders.emplace_back();
  return {files_in(folders, need), where + "or on the loader's path"};
}

std::string advice(const Need& need) {
  if (need.loads(13)) {
    return "Install one with `pip install nvidia-cuda-nvrtc` or conda-forge's cuda-nvrtc, or set "
           "HOTFORGE_NVRTC "
           "to the folder that holds libnvrtc.so.13";
  }
  return "Install one with `pip install nvidia-cuda-nvrtc-cu12 --upgrade`. If PyTorch pins an older one, add "
         "`--target DIR` and set HOTFORGE_NVRTC=DIR/nvidia/cuda_nvrtc/lib";
}

/// Why each library was passed over, by its path and its time of change.
using Objections = std::map<std::pair<fs::path, fs::file_time_type>, std::string>;

// Those passed over are unloaded, or the loader would give them to whoever next asks for NVRTC by name. NVRTC
// leaks 71 KiB each time that it is unloaded, so a file is not tried again unless it changes.
std::unique_ptr<NvrtcLibrary> first_that_suits(const Need& need, Objections& known) {
  const Candidates candidates = candidates_for(need);
  std::set<std::string> reasons;
  for (const fs::path& file : candidates.files) {
    std::error_code ignored;
    const std::pair key(file, fs::last_write_time(file, ignored));
    try {
      if (known.contains(key)) {
        reasons.insert(known.at(key));
      } else if (std::unique_ptr<NvrtcLibrary> nvrtc = NvrtcLibrary::open(file)) {
        const std::string why = objection(*nvrtc, need);
        if (why.empty()) return nvrtc;
        known[key] = fmt::format("NVRTC {} at {} {}. ", nvrtc->info.version, nvrtc->info.path, why);
        reasons.insert(known.at(key));
      } else if (file.has_parent_path() && fs::exists(file, ignored)) {
        reasons.insert(fmt::format("{}. ", dlerror()));
      }
    } catch (const Error& error) {
      reasons.insert(fmt::format("{}. ", error.what()));
    }
  }
  fail(ErrorKind::unavailable, "compiling needs NVRTC {}.{} or {}, and none that suits is {}. {}{}",
       need.oldest().first, need.oldest().second, need.loads(13) ? "later" : "a later 12.x", candidates.where,
       fmt::join(reasons, ""), advice(need));
}

}  // namespace

// A failed search is made again on the next call, as a hint may have come since.
const NvrtcLibrary& choose_nvrtc(int cuda, std::string_view target) {
  Need need{.cuda = cuda};
  if (target.starts_with("sm_")) std::from_chars(target.begin() + 3, target.end(), need.arch);

  static std::mutex mutex;
  static auto* const searches = new std::map<Need, std::pair<std::unique_ptr<NvrtcLibrary>, Objections>>;
  const std::lock_guard lock(mutex);
  auto& [nvrtc, objections] = (*searches)[need];
  if (!nvrtc) nvrtc = first_that_suits(need, objections);
  return *nvrtc;
}

NvrtcInfo nvrtc_info(int cuda, std::string_view target) { return choose_nvrtc(cuda, target).info; }

}  // namespace hotforge::jit
