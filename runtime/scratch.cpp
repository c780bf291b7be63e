#include "runtime/scratch.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "driver/mapping.h"
#include "driver/stream.h"
#include "framework/problem.h"
#include "runtime/background.h"

namespace hotforge::detail {
namespace {

/// A borrowed area is freed after one or two of these with no call.
constexpr std::chrono::milliseconds kIdle{50};
constexpr std::size_t kAlignment = 256;

using Memory = std::shared_ptr<std::byte>;

/// Cuts areas from mappings, as many need only the counters, a small part of a page.
class Carver {
 public:
  Memory carve(std::size_t bytes) {
    std::shared_ptr<driver::Mapping> mapping = last_.lock();
    if (!mapping || used_ + bytes > mapping->size()) {
      last_ = mapping = std::make_shared<driver::Mapping>(bytes);
      used_ = 0;
    }
    std::byte* const data = mapping->data() + used_;
    used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    return {mapping, data};
  }

 private:
  std::weak_ptr<driver::Mapping> last_;
  std::size_t used_ = 0;
};

}  // namespace

struct ScratchPool::Area {
  const driver::Context* context = nullptr;
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  /// Set while a thread puts a call's launches on the stream. A second thread on the same stream gets
  /// another area, since its launches could fall between them.
  std::atomic<bool> taken = true;
  /// Whether it was taken since the last trim.
  bool used = true;

  /// It is kept, or borrowed with an event, or else a graph's.
  driver::Buffer kept;
  Memory borrowed;
  std::optional<driver::Event> last_call;
  std::weak_ptr<std::byte> in_graph;

  [[nodiscard]] bool suits(const driver::Context& wanted, std::size_t least) const {
    return context == &wanted && bytes >= least && !taken.load(std::memory_order_acquire);
  }
  [[nodiscard]] bool idle() const {
    return last_call && !taken.load(std::memory_order_acquire) && last_call->has_passed();
  }
};

class ScratchPool::Areas : public std::enable_shared_from_this<Areas> {
 public:
  Area& take(const driver::Context& context, Stream stream, std::size_t bytes) {
    const std::optional<std::uint64_t> capture = driver::capture_id(stream);
    const Key key = capture ? Key(*capture, stream) : Key(driver::stream_id(stream), nullptr);
    const std::lock_guard lock(mutex_);
    Table& table = capture ? captures_ : streams_;
    const auto [first, end] = table.equal_range(key);
    auto found = std::find_if(first, end, [&](auto& entry) { return entry.second->suits(context, bytes); });
    if (found == end) {
      found = table.emplace(key,
                            capture ? for_graph(context, stream, bytes) : for_stream(context, stream, bytes));
    }
    Area& area = *found->second;
    area.taken.store(true, std::memory_order_relaxed);
    area.used = true;
    if (area.borrowed) latest_ = &area;
    return area;
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, area] : streams_) {
      if (area->last_call) area->last_call->wait();
    }
    streams_.clear();
  }

 private:
  /// A capture's id and a stream's handle, or else a stream's id alone.
  using Key = std::pair<std::uint64_t, Stream>;
  using Table = std::multimap<Key, std::unique_ptr<Area>>;

  static std::unique_ptr<Area> zeroed(const driver::Context& context, Stream stream, std::byte* data,
                                      std::size_t bytes) {
    driver::fill(data, 0, kCounterBytes, stream);
    auto area = std::make_unique<Area>();
    area->context = &context;
    area->data = data;
    area->bytes = bytes;
    return area;
  }

  std::unique_ptr<Area> for_graph(const driver::Context& context, Stream stream, std::size_t bytes) {
    std::erase_if(captures_,
                  [](const auto& entry) { return entry.second->in_graph.expired() && !entry.second->taken; });
    const Memory memory = carvers_[&context].carve(bytes);
    driver::on_graph_end(stream, [held = memory]() mutable { run_later({}, [last = std::move(held)] {}); });
    std::unique_ptr<Area> area = zeroed(context, stream, memory.get(), bytes);
    area->in_graph = memory;
    return area;
  }

  std::unique_ptr<Area> for_stream(const driver::Context& context, Stream stream, std::size_t bytes) {
    if (kept_bytes_ + bytes <= kKeptBytes) {
      driver::Buffer buffer(bytes);
      std::unique_ptr<Area> area = zeroed(context, stream, buffer.data(), bytes);
      area->kept = std::move(buffer);
      kept_bytes_ += bytes;
      return area;
    }

    // An event must be of its stream's context, which a green one's need not share with the plan.
    const driver::Context& home = context.for_stream(stream);
    const auto spare = std::find_if(streams_.begin(), streams_.end(), [&](const auto& entry) {
      const Area& area = *entry.second;
      return area.suits(context, bytes) && area.idle() && &area.last_call->context() == &home;
    });
    if (spare != streams_.end()) return std::move(streams_.extract(spare).mapped());

    Memory memory = carvers_[&context].carve(bytes);
    const driver::ContextScope entered(home);
    driver::Event event(driver::Event::Timing::off);
    std::unique_ptr<Area> area = zeroed(context, stream, memory.get(), bytes);
    area->borrowed = std::move(memory);
    area->last_call.emplace(std::move(event));
    if (++borrowed_ == 2) trim_later();
    return area;
  }

  void trim_later() {
    run_later(kIdle, [weak = weak_from_this()] {
      if (const std::shared_ptr<Areas> self = weak.lock()) self->trim();
    });
  }

  void trim() {
    // Declared first, so that they are freed with no lock held.
    std::vector<Table::node_type> freed;
    const std::lock_guard lock(mutex_);
    for (auto next = streams_.begin(); next != streams_.end();) {
      const auto entry = next++;
      Area& area = *entry->second;
      if (!std::exchange(area.used, false) && &area != latest_ && area.idle())
        freed.push_back(streams_.extract(entry));
    }
    borrowed_ -= freed.size();
    if (borrowed_ > 1 && !streams_.empty()) trim_later();
  }

  std::mutex mutex_;
  Table streams_;
  Table captures_;
  std::map<const driver::Context*, Carver> carvers_;
  std::size_t kept_bytes_ = 0;
  /// How many areas are borrowed, and the one that was last. A trim is due whenever there are several.
  std::size_t borrowed_ = 0;
  const Area* latest_ = nullptr;
};

ScratchPool::ScratchPool() : areas_(std::make_shared<Areas>()) {}

ScratchPool::~ScratchPool() { areas_->clear(); }

ScratchPool::Lease::Lease(ScratchPool& pool, const driver::Context& context, Stream stream, std::size_t bytes)
    : area_(pool.areas_->take(context, stream, bytes)), stream_(stream) {}

ScratchPool::Lease::~Lease() {
  try {
    if (area_.last_call) area_.last_call->record(stream_);
    area_.taken.store(false, std::memory_order_release);
  } catch (const Error&) {
    // Nothing can tell when its work ends, so it stays taken.
  }
}

std::byte* ScratchPool::Lease::data() const { return area_.data; }

}  // namespace hotforge::detail
