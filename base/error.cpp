#include "base/error.h"

namespace hotforge {

Error::Error(ErrorKind kind, const std::string& message)
    : std::runtime_error(detail::printable(message)), kind_(kind) {}

void throw_formatted(ErrorKind kind, fmt::string_view format, fmt::format_args values) {
  throw Error(kind, fmt::vformat(format, values));
}

}  // namespace hotforge
