// The workspaces that the runtime provides when a caller brings none.
#pragma once

#include <cstddef>
#include <memory>

#include "driver/context.h"
#include "hotforge/tensor.h"

namespace hotforge::detail {

/// Work that may run at the same time never shares a workspace:
///
/// - Each stream of a capture gets its own, which goes when the graph and all that was made from it have
/// gone.
///   Graphs that were captured on one stream may be replayed on several at once.
/// - The first streams keep theirs, up to kKeptBytes in all. CUDA does not say when a stream is destroyed.
/// - Later streams borrow one. An event after each call says when it is idle, and then any stream may take
/// it.
///   Of those that stay idle, all but one are freed.
class ScratchPool {
  struct Area;
  class Areas;

 public:
  /// Keeping saves a call the event, which costs half a microsecond and ends the overlap of launches.
  static constexpr std::size_t kKeptBytes = std::size_t{16} << 20;

  /// Hold it, with `context` current, until the call's last launch is on the stream.
  class Lease {
   public:
    Lease(ScratchPool& pool, const driver::Context& context, Stream stream, std::size_t bytes);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    [[nodiscard]] std::byte* data() const;

   private:
    Area& area_;
    Stream stream_;
  };

  ScratchPool();
  /// Waits for the streams' work. Graphs keep their scratch.
  ~ScratchPool();
  ScratchPool(const ScratchPool&) = delete;
  ScratchPool& operator=(const ScratchPool&) = delete;

 private:
  std::shared_ptr<Areas> areas_;
};

}  // namespace hotforge::detail
