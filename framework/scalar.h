// What the tables of fields and settings are made of: a member that holds one number, and the values it may
// take.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "framework/member.h"
#include "hotforge/tensor.h"

namespace hotforge {

/// A bool, int, 64-bit integer, int-sized enum, DType or optional DType in some struct, read as a number.
class Scalar : public Member {
 public:
  enum class Type { flag, int32, int64, word, dtype, optional_dtype };
  /// The number of an empty optional.
  static constexpr std::int64_t kAbsent = -1;

  template <class Struct, class T>
  Scalar(T Struct::*pointer) : Member(pointer), type_(type_of<T>()) {}

  [[nodiscard]] Type type() const { return type_; }

  [[nodiscard]] std::int64_t get(const void* object) const {
    switch (type_) {
      case Type::flag: return of<bool>(object) ? 1 : 0;
      case Type::int64: return of<std::int64_t>(object);
      case Type::dtype: return static_cast<int>(of<DType>(object));
      case Type::optional_dtype: {
        const auto& dtype = of<std::optional<DType>>(object);
        return dtype ? static_cast<int>(*dtype) : kAbsent;
      }
      default: return load<int>(object);
    }
  }

  void set(void* object, std::int64_t value) const;

 private:
  template <class T>
  static constexpr Type type_of() {
    if constexpr (std::is_same_v<T, bool>) {
      return Type::flag;
    } else if constexpr (std::is_same_v<T, DType>) {
      return Type::dtype;
    } else if constexpr (std::is_same_v<T, std::optional<DType>>) {
      return Type::optional_dtype;
    } else {
      static_assert(std::is_integral_v<T> ? sizeof(T) >= 4 : std::is_enum_v<T> && sizeof(T) == 4);
      return std::is_enum_v<T> ? Type::word : sizeof(T) == 4 ? Type::int32 : Type::int64;
    }
  }

  Type type_;
};

/// A range of integers, or words with spaces between. An enum's words are its enumerators, in order.
struct Values {
  /// Those of a flag.
  Values() = default;
  Values(int least, int most, int step = 1) : least(least), most(most), step(step) {}
  Values(const char* words) : words(words) {}

  [[nodiscard]] std::vector<std::string_view> list() const;

  int least = 0;
  int most = 1;
  int step = 1;
  std::string_view words;
};

}  // namespace hotforge
