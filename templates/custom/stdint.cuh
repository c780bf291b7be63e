// What a user's kernel gets for <stdint.h> and <cstdint>, which NVRTC lacks.
#pragma once

#define HF_INTEGERS(bits, type)      \
  using int##bits##_t = signed type; \
  using uint##bits##_t = unsigned type;

#define HF_ALL_INTEGERS  \
  HF_INTEGERS(8, char)   \
  HF_INTEGERS(16, short) \
  HF_INTEGERS(32, int)   \
  HF_INTEGERS(64, long)  \
  HF_INTEGERS(ptr, long)

HF_ALL_INTEGERS
namespace std {
HF_ALL_INTEGERS
}

#undef HF_ALL_INTEGERS
#undef HF_INTEGERS
