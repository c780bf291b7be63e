#include "base/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "base/error.h"

namespace hotforge {

TemporaryFolder::TemporaryFolder() {
  const char* const variable = std::getenv("TMPDIR");
  const std::filesystem::path parent = variable != nullptr && *variable != '\0' ? variable : "/tmp";
  path_ = parent / "hotforge-XXXXXX";
  if (mkdtemp(path_.data()) == nullptr) {
    fail(ErrorKind::cache, "cannot make a folder in {}: {}; set TMPDIR to a writable folder", parent.native(),
         std::strerror(errno));
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace hotforge
