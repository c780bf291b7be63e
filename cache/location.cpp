#include "cache/location.h"

#include <fmt/core.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>

#include "base/log.h"
#include "cache/cache.h"
#include "cache/database.h"

namespace hotforge::cache {
namespace {

namespace fs = std::filesystem;

fs::path home_folder() {
  if (const char* home = std::getenv("HOME"); home != nullptr && *home == '/') return home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  getpwuid_r(geteuid(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_dir : "/";
}

fs::path default_folder() {
  // The XDG specification has a relative path ignored.
  const char* root = std::getenv("XDG_CACHE_HOME");
  return (root != nullptr && *root == '/' ? root : home_folder() / ".cache") / "hotforge";
}

}  // namespace

std::string default_path() {
  const fs::path folder = default_folder();
  fs::path file = folder / "kernels.db";
  struct stat status {};
  if (stat(folder.c_str(), &status) != 0) return file;
  // Root is trusted, as images are built by root and run by others.
  if ((status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & S_IWOTH) == 0) return file;
  log::warn_once(
      fmt::format("another user can write to {}, so kernels are kept in memory; make it private, or set "
                  "HOTFORGE_CACHE={} to "
                  "trust it",
                  folder.native(), file.native()));
  return {};
}

std::string absolute_path(const std::string& path) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  return error ? "./" + path : absolute.native();
}

std::string without_links(const std::string& path) {
  constexpr int kMaxLinks = 40;
  std::error_code error;
  fs::path file = absolute_path(path);
  for (int i = 0; i < kMaxLinks && fs::is_symlink(file, error); ++i)
    file = file.parent_path() / fs::read_symlink(file, error);
  const fs::path canonical = fs::weakly_canonical(file, error);
  return error ? file : canonical;
}

bool same_file(const std::string& a, const std::string& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing) || without_links(a) == without_links(b);
}

void make_folder_for(const std::string& file) {
  const fs::path folder = fs::path(file).parent_path();
  std::error_code error;
  if (fs::is_directory(folder, error)) return;
  if (folder == default_folder()) {
    fs::create_directories(folder.parent_path(), error);
    mkdir(folder.c_str(), S_IRWXU);
  }
  fs::create_directories(folder, error);
  if (error) {
    throw Fault(Fault::Cause::other, file,
                fmt::format("cannot be made ({}); choose a file in a writable folder", error.message()));
  }
}

}  // namespace hotforge::cache
