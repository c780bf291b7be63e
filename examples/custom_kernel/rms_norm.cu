// residual += x, and out = weight * residual / sqrt(mean(residual^2) + eps), for rows of N elements.
// hotforge defines N, THREADS and T, which is fp16, bf16 or fp32.

using hotforge::bit_cast;

// A thread moves 16 bytes at a time.
constexpr int kWidth = 16 / sizeof(T);
constexpr int kVectors = N / kWidth;
constexpr int kTurns = (kVectors + THREADS - 1) / THREADS;
static_assert(N % kWidth == 0, "a row is a whole number of 16-byte vectors");

struct Vector {
  T at[kWidth];
};

__device__ bool in_row(int i) { return kVectors % THREADS == 0 || i < kVectors; }

__device__ uint4 load(const T* row, int i) {
  return in_row(i) ? reinterpret_cast<const uint4*>(row)[i] : uint4{};
}

__device__ void store(T* row, int i, uint4 bits) {
  if (in_row(i)) reinterpret_cast<uint4*>(row)[i] = bits;
}

// Rounds f(a, b) to T, for each pair of elements. One instruction rounds two 16-bit values.
template <class E = T>
__device__ uint4 combine(uint4 a, uint4 b, auto f) {
  const auto at = [&](int j) { return f(bit_cast<Vector>(a).at[j], bit_cast<Vector>(b).at[j]); };
  const auto word = [&](int i) {
    if constexpr (sizeof(E) == 2) {
      return hotforge::pack<E>(at(2 * i), at(2 * i + 1));
    } else {
      return bit_cast<unsigned>(at(i));
    }
  };
  return {word(0), word(1), word(2), word(3)};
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
  uint4 added[kTurns], sums[kTurns], weights[kTurns];
#pragma unroll
  for (int turn = 0, i = threadIdx.x; turn < kTurns; ++turn, i += THREADS) {
    added[turn] = load(x + row, i);
    sums[turn] = load(residual + row, i);
    weights[turn] = load(weight, i);
  }

  float squares = 0;
#pragma unroll
  for (int turn = 0, i = threadIdx.x; turn < kTurns; ++turn, i += THREADS) {
    sums[turn] = combine(sums[turn], added[turn], [](float a, float b) { return a + b; });
    store(residual + row, i, sums[turn]);
    for (const float sum : bit_cast<Vector>(sums[turn]).at) squares += sum * sum;
  }

  __shared__ float of_warps[THREADS / 32];
  const int lane = threadIdx.x % 32;
  squares = warp_sum(squares);
  if (lane == 0) of_warps[threadIdx.x / 32] = squares;
  __syncthreads();
  const float scale = rsqrtf(warp_sum(lane < THREADS / 32 ? of_warps[lane] : 0) * (1.0F / N) + eps);

#pragma unroll
  for (int turn = 0, i = threadIdx.x; turn < kTurns; ++turn, i += THREADS)
    store(out + row, i, combine(sums[turn], weights[turn], [=](float a, float b) { return a * scale * b; }));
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
