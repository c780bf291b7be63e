// Paths of cache files.
#pragma once

#include <string>

namespace hotforge::cache {

/// Keeps a path's meaning across a change of directory, and keeps SQLite from reading it as a URI.
std::string absolute_path(const std::string& path);

/// The absolute path that the last of any symbolic links names, whether or not a file is there.
std::string without_links(const std::string& path);

/// By any names, and even if it is yet to be made.
bool same_file(const std::string& a, const std::string& b);

/// Makes a file's missing folders; the default cache's is private. Throws Fault.
void make_folder_for(const std::string& file);

}  // namespace hotforge::cache
