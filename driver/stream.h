// Streams, graphs and events.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "hotforge/tensor.h"

struct CUgraphExec_st;
struct CUevent_st;

namespace hotforge::driver {

class Context;

void synchronize(Stream stream = nullptr);

/// The id of the capture that `stream` is in, if any. Unique in the process.
std::optional<std::uint64_t> capture_id(Stream stream);

/// Unique in the process, where handles are reused and the per-thread stream has one for all threads.
/// Not for a capturing stream: the driver may refuse, and spoil the capture.
std::uint64_t stream_id(Stream stream);

/// Has `end` called once the graph that `stream` is being captured into is destroyed, with all its copies and
/// instances, and their last launch has finished. It runs on a thread of the driver, and must not call CUDA.
void on_graph_end(Stream stream, std::function<void()> end);

/// For a scope, lets this thread allocate, load and wait while some stream is in a global-mode capture.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int previous_ = 0;
};

/// A non-blocking stream in the current context.
class OwnedStream {
 public:
  OwnedStream();
  ~OwnedStream();
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;

  [[nodiscard]] Stream get() const { return handle_; }

 private:
  Stream handle_ = nullptr;
};

/// The work that `record` puts on `stream`, captured and ready to replay.
class Graph {
 public:
  Graph(Stream stream, const std::function<void()>& record);
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void launch(Stream stream) const;

 private:
  CUgraphExec_st* handle_ = nullptr;
};

/// An event in the current context.
class Event {
 public:
  enum class Timing { on, off };

  explicit Event(Timing timing = Timing::on);
  ~Event();
  Event(Event&& other) noexcept;
  Event& operator=(Event&&) = delete;

  [[nodiscard]] const Context& context() const { return *context_; }
  void record(Stream stream) const;
  /// For these two, work that went with its context has ended.
  [[nodiscard]] bool has_passed() const noexcept;
  void wait() const noexcept;
  /// Waits for this event.
  [[nodiscard]] double microseconds_since(const Event& start) const;

 private:
  CUevent_st* handle_ = nullptr;
  const Context* context_ = nullptr;
};

}  // namespace hotforge::driver
