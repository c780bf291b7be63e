#include "tests/top_k/harness/model.h"

#include "templates/top_k/selection.cuh"
#include "tests/top_k/harness/machine.h"

namespace hotforge::testing {
namespace {

template <topk::Settings kGiven, int kGivenRoom>
struct Traits {
  static constexpr topk::Settings kSettings = kGiven;
  static constexpr int kRoom = kGivenRoom;
};

template <topk::Settings kSettings, int kRoom>
constexpr ModelKernel kKernel{
    kSettings, kRoom, [](const topk::Row& row, int k, unsigned seed) {
      using Selection = topk::Selection<Traits<kSettings, kRoom>, Machine>;
      return Machine::run({kSettings.cluster, kSettings.threads, sizeof(topk::Shared<kRoom>)}, seed, [&] {
        Selection::start();
        Selection::run(row, k);
      });
    }};

// threads, items, cluster, alone, few, prefetch
constexpr ModelKernel kSmall[] = {kKernel<topk::Settings{64, 8, 1, 16, 32, true}, 256>,
                                  kKernel<topk::Settings{64, 16, 4, 0, 32, true}, 512>,
                                  kKernel<topk::Settings{128, 8, 3, 8, 32, true}, 512>,
                                  kKernel<topk::Settings{64, 32, 2, 24, 64, false}, 1024>};
constexpr ModelKernel kReal[] = {kKernel<topk::Settings{512, 32, 1, 16, 128, true}, 2048>,
                                 kKernel<topk::Settings{256, 32, 16, 16, 128, true}, 4096>};

}  // namespace

std::span<const ModelKernel> small_kernels() { return kSmall; }
std::span<const ModelKernel> real_kernels() { return kReal; }

}  // namespace hotforge::testing
