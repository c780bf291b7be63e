#include "framework/scalar.h"

#include <ranges>

namespace hotforge {

void Scalar::set(void* object, std::int64_t value) const {
  const auto dtype = static_cast<DType>(value);
  switch (type_) {
    case Type::flag: return store(object, value != 0);
    case Type::int64: return store(object, value);
    case Type::dtype: return store(object, dtype);
    case Type::optional_dtype: return store(object, value == kAbsent ? std::nullopt : std::optional(dtype));
    default: return store(object, static_cast<int>(value));
  }
}

std::vector<std::string_view> Values::list() const {
  std::vector<std::string_view> result;
  for (const auto word : std::views::split(words, ' ')) result.emplace_back(word.begin(), word.end());
  return result;
}

}  // namespace hotforge
