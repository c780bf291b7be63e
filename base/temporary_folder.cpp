#include "base/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "base/error.h"

namespace hotforge {

TemporaryFolder::TemporaryFolder() : path_(std::filesystem::temp_directory_path() / "hotforge-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr)
    fail(ErrorKind::cache, "cannot make {}: {}; set TMPDIR to a writable folder", path_,
         std::strerror(errno));
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace hotforge
