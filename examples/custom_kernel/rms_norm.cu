// residual += x, and out = weight * residual / sqrt(mean(residual^2) + eps), for rows of N elements.
// hotforge defines T, N and THREADS.

struct alignas(16) Vector {
  T at[16 / sizeof(T)];
};

constexpr int kWidth = 16 / sizeof(T);
constexpr int kVectors = N / kWidth;
constexpr int kTurns = (kVectors + THREADS - 1) / THREADS;
static_assert(N % kWidth == 0, "a row is a whole number of 16-byte vectors");

__device__ Vector load(const T* row, int index) {
  return hotforge::bit_cast<Vector>(reinterpret_cast<const uint4*>(row)[index]);
}

__device__ void store(T* row, int index, Vector value) {
  reinterpret_cast<uint4*>(row)[index] = hotforge::bit_cast<uint4>(value);
}

__device__ float warp_sum(float value) {
  for (int other = 16; other > 0; other /= 2) value += __shfl_xor_sync(~0U, value, other);
  return value;
}

// A block takes a row, and keeps it in registers between its two passes.
__global__ void __launch_bounds__(THREADS)
    rms_norm(const T* __restrict__ x, T* __restrict__ residual, const T* __restrict__ weight,
             T* __restrict__ out, float eps) {
  const long long row = 1LL * blockIdx.x * N;
  Vector added[kTurns] = {}, sums[kTurns] = {}, weights[kTurns] = {};
#pragma unroll
  for (int turn = 0, i = threadIdx.x; turn < kTurns; ++turn, i += THREADS) {
    if (i >= kVectors) continue;
    added[turn] = load(x + row, i);
    sums[turn] = load(residual + row, i);
    weights[turn] = load(weight, i);
  }

  float squares = 0;
#pragma unroll
  for (int turn = 0, i = threadIdx.x; turn < kTurns; ++turn, i += THREADS) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const float sum = sums[turn].at[j] = T(float(sums[turn].at[j]) + float(added[turn].at[j]));
      squares += sum * sum;
    }
    if (i < kVectors) store(residual + row, i, sums[turn]);
  }

  __shared__ float of_warps[THREADS / 32];
  const int lane = threadIdx.x % 32;
  squares = warp_sum(squares);
  if (lane == 0) of_warps[threadIdx.x / 32] = squares;
  __syncthreads();
  const float scale = rsqrtf(warp_sum(lane < THREADS / 32 ? of_warps[lane] : 0) * (1.0F / N) + eps);

#pragma unroll
  for (int turn = 0, i = threadIdx.x; turn < kTurns; ++turn, i += THREADS) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      sums[turn].at[j] = T(float(sums[turn].at[j]) * scale * float(weights[turn].at[j]));
    if (i < kVectors) store(out + row, i, sums[turn]);
  }
}

// The answer that every config must give. As a template, it is compiled only when a search needs it.
template <class E>
__global__ void reference(const E* x, E* residual, const E* weight, E* out, float eps) {
  const long long row = 1LL * blockIdx.x * N;
  double squares = 0;
  for (int i = 0; i < N; ++i) {
    const float sum = residual[row + i] = E(float(residual[row + i]) + float(x[row + i]));
    squares += sum * sum;
  }
  const float scale = 1 / sqrt(squares / N + eps);
  for (int i = 0; i < N; ++i) out[row + i] = E(float(residual[row + i]) * scale * float(weight[i]));
}
