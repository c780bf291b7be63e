// c [M, N] = a [M, K] times the transpose of b [N, K], on tensor cores, for fp16 or bf16.
// hotforge defines T, N, K and the settings.
#include "templates/common/swizzle.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/ptx/shared.cuh"

using namespace hotforge;

constexpr int kThreads = 32 * WARPS_M * WARPS_N;
// A warp's share of the block's BM x BN outputs.
constexpr int kRows = BM / WARPS_M;
constexpr int kColumns = BN / WARPS_N;
// A stage holds BK columns of BM rows of a, and then of BN rows of b, in chunks of 16 bytes.
constexpr int kChunks = BK / 8;
constexpr int kStageBytes = (BM + BN) * kChunks * 16;
constexpr int kSharedBytes = STAGES * kStageBytes;
constexpr int kSteps = ceil_div(K, BK);

static_assert(K % 8 == 0 && N % 2 == 0, "K must be a multiple of 8, and N of 2");
// These reject some configs, which costs a search far less than timing them would.
static_assert(kRows * kColumns <= 32 * 128 && BM * BN <= 32768, "the sums do not fit in registers");
static_assert(kSharedBytes <= 227 * 1024, "the stages do not fit in shared memory");

__device__ u32 place(u32 stage, int row, int chunk) {
  return stage + SwizzledTile{BM + BN, 16 * kChunks}.offset(row, chunk);
}

// Rows past the matrix's end repeat its last, as their sums are never stored. Columns past it are zeros.
template <int kFirst, int kCount>
__device__ void copy_tile(u32 stage, const T* matrix, int first_row, int rows, int step) {
  const int chunk = threadIdx.x % kChunks;
  const int column = step * BK + 8 * chunk;
#pragma unroll
  for (int start = 0; start < kCount; start += kThreads / kChunks) {
    const int row = start + threadIdx.x / kChunks;
    const T* from = matrix + i64{min(first_row + row, rows - 1)} * K + column;
    if (kCount * kChunks >= kThreads || row < kCount)
      ptx::copy_async(place(stage, kFirst + row, chunk), from, K % BK == 0 || column < K);
  }
}

__global__ void __launch_bounds__(kThreads) matmul(const T* a, const T* b, T* c, int M) {
  // Blocks that run together take a band of GROUP tiles' rows, and so share a and b in L2.
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  const int band = block / (GROUP * gridDim.y) * GROUP;
  const int in_band = block % (GROUP * gridDim.y);
  const int height = min(GROUP, int(gridDim.x) - band);
  const int m = (band + in_band % height) * BM;
  const int n = in_band / height * BN;

  const int lane = threadIdx.x % 32;
  const int warp_m = threadIdx.x / 32 % WARPS_M * kRows;
  const int warp_n = threadIdx.x / 32 / WARPS_M * kColumns;
  const auto stage_of = [](u32 step) { return ptx::address_at(step % STAGES * kStageBytes); };
  const auto copy = [&](int step) {
    if (step < kSteps) {
      copy_tile<0, BM>(stage_of(step), a, m, M, step);
      copy_tile<BM, BN>(stage_of(step), b, n, N, step);
    }
    ptx::commit_copies();
  };

  float sums[kRows / 16][kColumns / 8][4] = {};
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) copy(step);
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    ptx::wait_copies<STAGES - 2>();
    __syncthreads();
    copy(step + STAGES - 1);
    const u32 stage = stage_of(step);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      u32 left[kRows / 16][4];
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i)
        ptx::load_matrices(left[i], place(stage, warp_m + lane % 16, chunk + lane / 16) + i * 256 * kChunks);
#pragma unroll
      for (int j = 0; j < kColumns / 16; ++j) {
        u32 right[4];
        const int row = BM + warp_n + lane / 16 * 8 + lane % 8;
        ptx::load_matrices(right, place(stage, row, chunk + lane / 8 % 2) + j * 256 * kChunks);
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          ptx::mma<T>(sums[i][2 * j], left[i], right[0], right[1]);
          ptx::mma<T>(sums[i][2 * j + 1], left[i], right[2], right[3]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) {
    const int row = m + warp_m + 8 * i + lane / 4;
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const int column = n + warp_n + 8 * j + 2 * (lane % 4);
      const float* pair = sums[i / 2][j] + 2 * (i % 2);
      if (row < M && (N % BN == 0 || column < N))
        *reinterpret_cast<u32*>(c + i64{row} * N + column) = pack<T>(pair[0], pair[1]);
    }
  }
}

template <class E>
__global__ void reference(const E* a, const E* b, E* c, int M) {
  const i64 row = blockIdx.x * blockDim.x + threadIdx.x;
  const i64 column = blockIdx.y * blockDim.y + threadIdx.y;
  if (row >= M || column >= N) return;
  float sum = 0;
  for (int k = 0; k < K; ++k) sum += float(a[row * K + k]) * float(b[column * K + k]);
  c[row * N + column] = E(sum);
}
