// What find_share gives each block, with its block-wide sum done by a loop.
#pragma once

#include <vector>

#include "templates/fp8_index/common/schedule.cuh"

namespace hotforge::testing {

inline std::vector<indexer::Share> shares_of(const indexer::IndexParams& p, indexer::Tiling tiling,
                                             int blocks, int threads) {
  std::vector<indexer::Tally> tallies;
  u32 total = 0;
  for (int thread = 0; thread < threads; ++thread)
    total += tallies.emplace_back(p, tiling, thread, threads).cost;
  std::vector<indexer::Share> shares(blocks);
  u32 before = 0;
  for (const indexer::Tally& tally : tallies) {
    for (int block = 0; block < blocks; ++block) tally.claim(before, total, block, blocks, shares[block]);
    before += tally.cost;
  }
  return shares;
}

}  // namespace hotforge::testing
