#include "errors.h"

#include <fmt/core.h>

#include "hotforge/error.h"

namespace hotforge::python {
namespace {

const char* class_name(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::invalid_argument: return "InvalidArgumentError";
    case ErrorKind::unavailable: return "UnavailableError";
    case ErrorKind::compile: return "CompileError";
    case ErrorKind::not_cached: return "NotCachedError";
    case ErrorKind::cuda: return "CudaError";
    case ErrorKind::out_of_memory: return "OutOfMemoryError";
    case ErrorKind::cache: return "CacheError";
  }
  return "Error";
}

}  // namespace

void refuse(const std::string& message) { throw Error(ErrorKind::invalid_argument, message); }

void refuse_type(std::string_view name, nb::handle value, std::string_view wanted) {
  // reprlib shortens what would otherwise be pages of a list or a tensor.
  const nb::str shown(nb::module_::import_("reprlib").attr("repr")(value));
  const std::string message =
      fmt::format("{} is {} ({}); pass {}", name, shown.c_str(), nb::inst_name(value).c_str(), wanted);
  throw nb::type_error(message.c_str());
}

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object type = nb::module_::import_("hotforge._errors").attr(class_name(error.kind()));
      // Unlike PyErr_SetString, this accepts a message that quotes a path which is not UTF-8.
      PyErr_Format(type.ptr(), "%s", error.what());
    }
  });
}

}  // namespace hotforge::python
