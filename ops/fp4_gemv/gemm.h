// What the two GEMM families share on the host: the choice of a schedule, and the workspace.
#pragma once

#include "ops/fp4_gemv/operation.h"
#include "templates/fp4_gemv/gemm/layout.cuh"

namespace hotforge::gemv::gemm {

constexpr int kMaxSplits = 64;
constexpr int kMaxWorkers = 512;

/// A kernel on a GPU, as the schedule sees it.
struct Tiling {
  /// A block's.
  Stage stage;
  int cluster = 1;
  /// That run at once.
  int workers = 1;
  int blocks_per_sm = 1;
  /// The tiles may be narrowed by up to widths - 1 times `width_step`.
  int widths = 1;
  int width_step = 0;
  int band = 1;
  /// The parts that each left-over tile is cut into; 0 takes the quickest.
  int splits = 0;
  /// An SM's rates: multiply-adds, and weights decoded, a clock.
  double products = 0;
  double weights = 0;
};

struct Scheduled {
  Schedule schedule{};
  /// An estimate, good for comparing schedules and tilings.
  double clocks = 0;
};

/// For at most most_tokens() tokens. It depends on nothing but its arguments, so a call's sums have a fixed
/// order.
Scheduled schedule_for(const Tiling& tiling, int m, int n, int k);

/// Of one launch, whose tiles are counted in 31 bits.
int most_tokens(const Tiling& tiling, int n);

/// It does not grow with M, N or K.
std::size_t workspace_bytes(const Tiling& tiling);

/// Why neither family can take a problem; empty if they can.
std::string obstacle(const GemvProblem& problem);

/// The few best of the configs that fit, for the rows that the problem's bucket stands for.
std::vector<Config> quickest(const GemvFamily& family, const GemvProblem& problem, const Gpu& gpu,
                             const Config& pins, const std::vector<Config>& configs,
                             const std::function<Tiling(const Config&)>& tiling_of);

/// Calls launch(params) for each run of a call's tokens, with all but the tensor maps filled in.
template <class Launch>
void for_each_launch(const Call& call, const Tiling& tiling, std::byte* workspace, const Launch& launch) {
  GemmParams params{.gemv = params_of(call.args), .counters = reinterpret_cast<u32*>(workspace)};
  Params& p = params.gemv;
  p.partials = reinterpret_cast<float*>(workspace + kCounterBytes);
  const int run = most_tokens(tiling, call.variant.n);
  for (const int m = p.end_token; p.first_token < m; p.first_token = p.end_token) {
    p.end_token = least(m, p.first_token + run);
    params.schedule =
        schedule_for(tiling, p.end_token - p.first_token, call.variant.n, call.variant.k).schedule;
    launch(params);
  }
}

}  // namespace hotforge::gemv::gemm
