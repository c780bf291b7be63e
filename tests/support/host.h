// Small helpers of tests that need no GPU.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <sstream>
#include <string>
#include <thread>

#include "base/temporary_folder.h"
#include "hotforge/tensor.h"

namespace hotforge::testing {

/// The message that `call` throws, if it is of that kind.
inline std::string error_of(ErrorKind kind, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.kind() == kind ? error.what() : "another kind of error";
  }
  return "no error";
}

inline std::string refusal(const std::function<void()>& call) {
  return error_of(ErrorKind::invalid_argument, call);
}

/// A row-major tensor at an aligned address of its own, with no memory behind it.
inline Tensor unread(DType dtype, std::initializer_list<std::int64_t> shape, int device = -1) {
  static std::uintptr_t place = 0;
  place = place % 0xFFFF + 1;
  Tensor tensor(reinterpret_cast<void*>(place << 44), dtype, shape);
  tensor.device = device;
  return tensor;
}

/// Waits for another thread to make the condition true. False if a minute passes first.
inline bool eventually(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 6000; ++tries) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

inline std::string read_file(const std::filesystem::path& file) {
  std::ostringstream bytes;
  bytes << std::ifstream(file, std::ios::binary).rdbuf();
  return std::move(bytes).str();
}

inline void write_file(const std::filesystem::path& file, std::string_view bytes) {
  std::ofstream(file, std::ios::binary) << bytes;
}

/// Sets an environment variable for a scope. Null unsets it.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  Variable(const char* name, const std::string& value) : Variable(name, value.c_str()) {}
  ~Variable() { set(old_ ? old_->c_str() : nullptr); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;

 private:
  void set(const char* value) const { value != nullptr ? setenv(name_, value, 1) : unsetenv(name_); }

  const char* name_;
  std::optional<std::string> old_;
};

}  // namespace hotforge::testing
