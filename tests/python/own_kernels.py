"""Users' kernels that the tests run. Where a setting BAD is not 0, it plants a mistake."""

import runpy
from pathlib import Path

from hotforge import Kernel

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/custom_kernel"
rms_norm, matmul = (runpy.run_path(str(EXAMPLES / f"{name}.py"))[name] for name in ("rms_norm", "matmul"))

# The right configs idle, so that each mistake would win if it passed.
MISTAKES = {
    1: "out[5] is",
    2: "out[999] is",
    3: "just after out",
    4: "an input must not change",
    5: "total[7] is",
}
accumulate = Kernel(
    "accumulate",
    source="""
    __global__ void accumulate(T* x, T* total, T* out, int n) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (BAD == 0) for (const long long start = clock64(); clock64() < start + 20000;) {}
      if (BAD == 3 && i == n) out[i] = T(0.0F);
      if (i >= n) return;
      const float value = x[i];
      if (BAD != 2 || i < n - 1) out[i] = T(value + (BAD == 1 && i == 5 ? 2 : 0));
      total[i] = T(total[i] + value + (BAD == 5 && i == 7 ? 4 : 0));
      if (BAD == 4) x[i] = T(value + 1);
    }""",
    arguments=[
        Kernel.input("x", "T", ["n"], fill=Kernel.uniform(0, 4)),
        Kernel.inout("total", "T", ["n"], fill=Kernel.uniform(0, 4)),
        Kernel.output("out", "T", ["n"]),
        Kernel.scalar("n"),
    ],
    settings={"BAD": [0, *MISTAKES], "THREADS": [128, 256]},
    grid=[("n", "THREADS")],
    block=["THREADS"],
)

# It traps unless its inputs are as declared, which makes a test of each fill.
gather = Kernel(
    "gather",
    source="""
    __global__ void gather(const float* table, long long pitch, const long long* ids, const int* offsets,
                           const unsigned* places, float* sums, int rows, int count) {
      const int bag = blockIdx.x;
      if (offsets[0] != 0 || offsets[gridDim.x] != count || offsets[bag] > offsets[bag + 1]) __trap();
      if (places[bag] >= gridDim.x) __trap();
      for (int column = threadIdx.x; column < WIDTH; column += THREADS) {
        float sum = 0;
        for (int i = offsets[bag]; i < offsets[bag + 1]; ++i) {
          if (ids[i] < 0 || ids[i] >= rows) __trap();
          sum += table[ids[i] * pitch + column];
        }
        sums[places[bag] * WIDTH + column] = sum;
      }
    }""",
    arguments=[
        Kernel.input("table", "fp32", ["rows", "WIDTH"]),
        Kernel.stride("pitch", "table", 0),
        Kernel.input("ids", "int64", ["count"], fill=Kernel.uniform(0, "rows")),
        Kernel.input("offsets", "int32", ["ends"], fill=Kernel.offsets(0, "count")),
        Kernel.input("places", "uint32", ["bags"], fill=Kernel.permutation(0, "bags")),
        Kernel.output("sums", "fp32", ["bags", "WIDTH"]),
        Kernel.scalar("rows"),
        Kernel.scalar("count"),
    ],
    constants=["WIDTH"],
    settings={"THREADS": [32, 64]},
    grid=["bags"],
    block=["THREADS"],
)

# Each block loads a tile by TMA, and stores that of the other block of its cluster.
swap_tiles = Kernel(
    "swap_tiles",
    source="""
    #include "templates/ptx/tma.cuh"
    using namespace hotforge;

    __global__ void swap_tiles(const __grid_constant__ TensorMap x, float* out, int rows) {
      ptx::Barrier& full = *ptx::shared_at<ptx::Barrier>(BM * 64 * 4);
      if (threadIdx.x == 0) {
        full.init(1);
        ptx::fence_async_proxy();
        full.arrive_expecting(BM * 64 * 4);
        ptx::tma_load(ptx::address_at(0), x, full, 0, blockIdx.y * BM);
      }
      __syncthreads();
      full.wait(0);
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      const float* other;
      asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(ptx::shared_at<float>(0)), "r"(blockIdx.y % 2 ^ 1));
      const int first = (blockIdx.y ^ 1) * BM * 64;
      for (int i = threadIdx.x; i < BM * 64 && first + i < rows * 64; i += 128) out[first + i] = other[i];
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }

    __global__ void copy(const float* x, float* out, int rows) {
      out[blockIdx.x * 64 + threadIdx.x] = x[blockIdx.x * 64 + threadIdx.x];
    }""",
    arguments=[
        Kernel.input("x", "fp32", ["rows", 64], tma={"box": ["BM", 64]}),
        Kernel.output("out", "fp32", ["rows", 64], rtol=0),
        Kernel.scalar("rows"),
    ],
    settings={"BM": [256, 32]},
    grid=[1, ("rows", "BM")],
    block=[128],
    cluster=[1, 2],
    shared_bytes="BM * 64 * sizeof(float) + 8",
    reference=Kernel.launch("copy", grid=["rows"], block=[64]),
)

# Copies a query tensor of depth 64 through the descriptor that q_tma makes.
copy_q = Kernel(
    "copy_q",
    source="""
    #include "templates/common/swizzle.cuh"
    #include "templates/ptx/tma.cuh"
    using namespace hotforge;

    __global__ void copy_q(const __grid_constant__ TensorMap q, uint4* out, int rows) {
      ptx::Barrier& full = *ptx::shared_at<ptx::Barrier>(64 * 128);
      if (threadIdx.x + threadIdx.y == 0) {
        full.init(1);
        ptx::fence_async_proxy();
        full.arrive_expecting(64 * 128);
        ptx::tma_load(ptx::address_at(0), q, full, 0, blockIdx.y, blockIdx.x * 64, blockIdx.z);
      }
      __syncthreads();
      full.wait(0);
      const int row = blockIdx.x * 64 + threadIdx.y;
      if (row >= rows) return;
      out[((blockIdx.z * rows + row) * gridDim.y + blockIdx.y) * 8 + threadIdx.x] =
          *ptx::shared_at<uint4>(SwizzledTile{64, 128}.offset(threadIdx.y, threadIdx.x));
    }""",
    arguments=[
        Kernel.input("q", "bf16", ["batch", "rows", "heads", 64], q_tma={"bm": 64}),
        Kernel.output("out", "bf16", ["batch", "rows", "heads", 64]),
        Kernel.scalar("rows"),
    ],
    grid=[("rows", 64), "heads", "batch"],
    block=[8, 64],
    shared_bytes="64 * 128 + 8",
)

# Each launch advances `cursor`, which the setup kernel sets.
append = Kernel(
    "append",
    source="""
    __global__ void append(int* cursor, float* log, float* spare, float value, int n) {
      if (*cursor < 3 || *cursor >= n) __trap();
      *spare = value;
      log[(*cursor)++] = *spare;
    }
    __global__ void start(int* cursor, float*, float*, float, int) { *cursor = 3; }""",
    arguments=[
        Kernel.inout("cursor", "int32", [1]),
        Kernel.inout("log", "fp32", ["n"]),
        Kernel.scratch("spare", "fp32", [1]),
        Kernel.scalar("value", "fp32"),
        Kernel.scalar("n"),
    ],
    settings={"UNUSED": [0, 1]},
    grid=[1],
    block=[1],
    setup=Kernel.launch("start", grid=[1], block=[1]),
)

# It faults at BAD = 1, and hangs at BAD = 2. Its output is NaN for a negative x.
root = Kernel(
    "root",
    source="""
    __global__ void root(const float* x, float* out, float shift) {
      if (BAD == 1) *reinterpret_cast<volatile float*>(4096ULL * gridDim.x) = 1;
      while (BAD == 2 && clock64() != 0) __nanosleep(1000);
      out[blockIdx.x] = sqrtf(x[blockIdx.x] + shift);
    }""",
    arguments=[
        Kernel.input("x", "fp32", ["n"]),
        Kernel.output("out", "fp32", ["n"]),
        Kernel.scalar("shift", "fp32", default=0),
    ],
    settings={"BAD": [0, 1, 2, 3]},
    grid=["n"],
    block=[1],
)

CALLS = [
    (rms_norm, {"T": "fp32", "rows": 3, "N": 1000}),
    (matmul, {"T": "fp16", "M": 300, "N": 202, "K": 136}),
    *[(accumulate, {"T": dtype, "n": 1000}) for dtype in ("bf16", "fp16", "fp32", "e4m3", "int64", "uint8")],
    (gather, {"rows": 50, "WIDTH": 70, "count": 200, "ends": 21, "bags": 20}),
    (swap_tiles, {"rows": 600}),
    (copy_q, {"batch": 2, "rows": 100, "heads": 3}),
    (append, {"n": 5, "value": 1.5}),
    (root, {"n": 64}),
]
