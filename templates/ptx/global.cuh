// Global memory.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::ptx {

/// A store of 2, 4 or 8 bytes under a predicate, where the compiler would put a branch around it.
template <class T>
HF_INLINE void store_if(bool wanted, void* to, T value) {
  if constexpr (sizeof(T) == 2) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p st.global.b16 [%1], %2;\n}"
                 :
                 : "r"(u32{wanted}), "l"(to), "h"(bit_cast<u16>(value))
                 : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p st.global.b32 [%1], %2;\n}"
                 :
                 : "r"(u32{wanted}), "l"(to), "r"(bit_cast<u32>(value))
                 : "memory");
  } else {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p st.global.b64 [%1], %2;\n}"
                 :
                 : "r"(u32{wanted}), "l"(to), "l"(bit_cast<u64>(value))
                 : "memory");
  }
}

}  // namespace hotforge::ptx
