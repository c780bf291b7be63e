// What a user's kernel gets for <stdint.h> and <cstdint>, which NVRTC lacks.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using intptr_t = long;
using uintptr_t = unsigned long;

// NOLINTBEGIN(bugprone-std-namespace-modification,misc-unused-using-decls): this is the library.
namespace std {
using ::int8_t, ::uint8_t, ::int16_t, ::uint16_t, ::int32_t, ::uint32_t, ::int64_t, ::uint64_t, ::intptr_t,
    ::uintptr_t;
}
// NOLINTEND(bugprone-std-namespace-modification,misc-unused-using-decls)
