#include "jit/nvrtc_search.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <sstream>

#include "jit/toolkit.h"

namespace hotforge::jit {
namespace {

namespace fs = std::filesystem;

std::mutex hints_mutex;
std::vector<fs::path> hints;

// The folder of the shared library or program that this code is linked into.
fs::path own_folder() {
  Dl_info info{};
  link_map* object = nullptr;
  if (dladdr1(&hints, &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP) == 0) return {};
  std::error_code ignored;
  return fs::canonical(*object->l_name != '\0' ? object->l_name : "/proc/self/exe", ignored).parent_path();
}

// Empty if the variable is.
fs::path under(const char* variable, const char* folder) {
  const char* root = std::getenv(variable);
  return root != nullptr && *root != '\0' ? fs::path(root) / folder : fs::path();
}

// The folders of nvidia-cuda-nvrtc and of nvidia-cuda-nvrtc-cu12.
void add_wheels(std::vector<fs::path>& folders, const fs::path& site_packages) {
  for (const char* wheel : {"nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"}) {
    if (std::error_code ignored; fs::is_directory(site_packages / wheel, ignored))
      folders.push_back(site_packages / wheel);
  }
}

void add_wheels_of_running_python(std::vector<fs::path>& folders) {
  const char* named = std::getenv("HOTFORGE_SITE_PACKAGES");
  std::istringstream list(named != nullptr ? named : "");
  for (std::string site_packages; std::getline(list, site_packages, ':');) add_wheels(folders, site_packages);
}

void add_wheels_of_active_environments(std::vector<fs::path>& folders) {
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    std::error_code ignored;
    for (const fs::directory_entry& python : fs::directory_iterator(under(variable, "lib"), ignored)) {
      if (python.path().filename().native().starts_with("python"))
        add_wheels(folders, python.path() / "site-packages");
    }
  }
}

}  // namespace

void hint_nvrtc_folder(const std::string& folder) {
  const std::lock_guard lock(hints_mutex);
  if (std::find(hints.begin(), hints.end(), folder) == hints.end()) hints.emplace_back(folder);
}

std::vector<fs::path> nvrtc_folders() {
  const std::lock_guard lock(hints_mutex);
  const fs::path own = own_folder();
  std::vector<fs::path> folders{own};
  // PyTorch has loaded its wheel's NVRTC already. The build's would be 100 MB more to read from disk.
  add_wheels_of_running_python(folders);
  // A wheel's build gives a relative folder, which leads from the package to NVIDIA's wheel beside it.
  if (const fs::path built = HOTFORGE_NVRTC_DIR; !built.empty())
    folders.push_back((own / built).lexically_normal());
  folders.insert(folders.end(), hints.begin(), hints.end());
  add_wheels_of_active_environments(folders);
  folders.insert(folders.end(),
                 {under("CONDA_PREFIX", "lib"), under("CUDA_HOME", "lib64"), "/usr/local/cuda/lib64"});
  std::erase(folders, fs::path());
  return folders;
}

}  // namespace hotforge::jit
