// A pointer to a data member without its types, so that one table can list members of any type.
#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <typeinfo>

#include "base/error.h"

namespace hotforge {

class Member {
 public:
  /// In the Itanium C++ ABI, a pointer to a data member is that member's offset.
  template <class Struct, class T>
  explicit Member(T Struct::*pointer)
      : offset_(std::bit_cast<std::ptrdiff_t>(pointer)), owner_(&typeid(Struct)) {}

  /// Catches a row of a table that names a member of another struct.
  template <class Struct>
  void expect_in(std::string_view row) const {
    if (*owner_ != typeid(Struct)) refuse("the row \"{}\" names a member of the wrong struct", row);
  }

  /// `T` and `object` must have the types that the pointer had.
  template <class T>
  [[nodiscard]] T& of(void* object) const {
    return *reinterpret_cast<T*>(static_cast<std::byte*>(object) + offset_);
  }
  template <class T>
  [[nodiscard]] const T& of(const void* object) const {
    return of<T>(const_cast<void*>(object));
  }

  /// These copy bytes, so `T` may stand for an enum of its size.
  template <class T>
  [[nodiscard]] T load(const void* object) const {
    T value;
    std::memcpy(&value, &of<std::byte>(object), sizeof(T));
    return value;
  }
  template <class T>
  void store(void* object, const T& value) const {
    std::memcpy(&of<std::byte>(object), &value, sizeof(T));
  }

 private:
  std::ptrdiff_t offset_;
  const std::type_info* owner_;
};

}  // namespace hotforge
