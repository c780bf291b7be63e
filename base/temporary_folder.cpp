#include "base/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"

namespace hotforge {

TemporaryFolder::TemporaryFolder() {
  std::error_code error;
  path_ = std::filesystem::temp_directory_path(error) / "hotforge-XXXXXX";
  if (!error && mkdtemp(path_.data()) == nullptr) error.assign(errno, std::generic_category());
  if (error) {
    const char* const variable = std::getenv("TMPDIR");
    fail(ErrorKind::cache,
         "cannot make a temporary folder with TMPDIR=\"{}\": {}; set TMPDIR to a writable folder",
         variable != nullptr ? variable : "", error.message());
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace hotforge
