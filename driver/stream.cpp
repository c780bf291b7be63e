#include "driver/stream.h"

#include <memory>
#include <utility>

#include "driver/api.h"

namespace hotforge::driver {

void synchronize(Stream stream) {
  const CallScope scope;
  HOTFORGE_CU(StreamSynchronize, stream);
}

std::optional<std::uint64_t> capture_id(Stream stream) {
  CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  HOTFORGE_CU(StreamGetCaptureInfo, stream, &state, &id, nullptr, nullptr, nullptr);
  if (state == CU_STREAM_CAPTURE_STATUS_NONE) return std::nullopt;
  if (state != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    throw_result(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "using the stream");
  }
  return id;
}

std::uint64_t stream_id(Stream stream) {
  unsigned long long id = 0;
  HOTFORGE_CU(StreamGetId, stream, &id);
  return id;
}

void on_graph_end(Stream stream, std::function<void()> end) {
  using End = std::function<void()>;
  CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  HOTFORGE_CU(StreamGetCaptureInfo, stream, &state, nullptr, &graph, nullptr, nullptr);
  auto owned = std::make_unique<End>(std::move(end));
  CUuserObject object = nullptr;
  HOTFORGE_CU(
      UserObjectCreate, &object, owned.get(),
      [](void* given) { (*std::unique_ptr<End>(static_cast<End*>(given)))(); }, 1,
      CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  std::ignore = owned.release();
  const CUresult result = cu().GraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (result != CUDA_SUCCESS) cu().UserObjectRelease(object, 1);
  check(result, "cuGraphRetainUserObject");
}

RelaxedCapture::RelaxedCapture() {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  HOTFORGE_CU(ThreadExchangeStreamCaptureMode, &mode);
  previous_ = mode;
}

RelaxedCapture::~RelaxedCapture() {
  auto mode = static_cast<CUstreamCaptureMode>(previous_);
  cu().ThreadExchangeStreamCaptureMode(&mode);
}

OwnedStream::OwnedStream() {
  const CallScope scope;
  HOTFORGE_CU(StreamCreate, &handle_, CU_STREAM_NON_BLOCKING);
}

OwnedStream::~OwnedStream() { cu().StreamDestroy(handle_); }

Graph::Graph(Stream stream, const std::function<void()>& record) {
  const auto end_capture = [stream] {
    CUgraph graph = nullptr;
    const CUresult result = cu().StreamEndCapture(stream, &graph);
    return std::pair(result,
                     std::unique_ptr<CUgraph_st, PFN_cuGraphDestroy_v10000>(graph, cu().GraphDestroy));
  };
  // Thread-local mode leaves the caller's other threads free to allocate and synchronise meanwhile.
  HOTFORGE_CU(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    record();
  } catch (...) {
    end_capture();
    throw;
  }
  const auto [result, graph] = end_capture();
  check(result, "cuStreamEndCapture");
  const CallScope scope;
  HOTFORGE_CU(GraphInstantiateWithFlags, &handle_, graph.get(), 0);
}

Graph::~Graph() { cu().GraphExecDestroy(handle_); }

void Graph::launch(Stream stream) const { HOTFORGE_CU(GraphLaunch, handle_, stream); }

Event::Event(Timing timing) {
  const CallScope scope;
  context_ = &scope.context;
  HOTFORGE_CU(EventCreate, &handle_, timing == Timing::on ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
}

Event::~Event() {
  if (handle_ != nullptr) release_in(*context_, [&] { cu().EventDestroy(handle_); });
}

Event::Event(Event&& other) noexcept
    : handle_(std::exchange(other.handle_, nullptr)), context_(other.context_) {}

bool Event::has_passed() const noexcept {
  bool passed = true;
  release_in(*context_, [&] { passed = cu().EventQuery(handle_) != CUDA_ERROR_NOT_READY; });
  return passed;
}

void Event::wait() const noexcept {
  release_in(*context_, [&] { cu().EventSynchronize(handle_); });
}

void Event::record(Stream stream) const { HOTFORGE_CU(EventRecord, handle_, stream); }

double Event::microseconds_since(const Event& start) const {
  const CallScope scope;
  HOTFORGE_CU(EventSynchronize, handle_);
  float milliseconds = 0;
  HOTFORGE_CU(EventElapsedTime, &milliseconds, start.handle_, handle_);
  return 1000.0 * milliseconds;
}

}  // namespace hotforge::driver
