// What the fake driver's handles point to, and the rules that several of its calls share.
#pragma once

#include <cuda.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "base/gpu.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/fake_driver/parts.h"

/// Work for the stream that it is given.
using Node = std::function<void(CUstream_st&)>;

/// Its destructor function runs when the last owner goes.
struct CUuserObject_st {
  std::shared_ptr<void> owner;
};

struct CUgraph_st {
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> objects;
};

struct CUgraphExec_st : CUgraph_st {};

struct Capture : CUgraph_st {
  cuuint64_t id = 0;
  CUstreamCaptureMode mode{};
  std::thread::id thread = std::this_thread::get_id();
  bool spoilt = false;
};

struct CUstream_st {
  CUctx_st* context = nullptr;
  unsigned long long id = 0;
  double clock_us = 0;
  unsigned char* last_memset = nullptr;
  std::optional<Capture> capture;
};

/// A device and its primary context, or a green context of one.
struct CUctx_st {
  int device = 0;
  hotforge::Gpu gpu;
  CUstream_st default_stream;
  std::size_t bytes_in_use = 0;
  bool ruined = false;
  bool hung = false;
  /// From a reset until it is retained again.
  bool destroyed = false;
};

struct CUfunc_st {
  CUmod_st* module = nullptr;
  std::string name;
  /// Its WHAT from FAKE_CUDA_KERNELS.
  std::string script;
  unsigned shared_bytes = 48 << 10;
};

struct CUmod_st {
  CUctx_st* context = nullptr;
  unsigned long long context_id = 0;
  hotforge::fake::Cubin cubin;
  std::map<std::string, CUfunc_st> functions;
};

struct CUevent_st {
  CUctx_st* context = nullptr;
  double time_us = 0;
  bool held = false;
};

namespace hotforge::fake {

struct Allocation {
  std::size_t bytes = 0;
  CUctx_st* context = nullptr;
  bool mapped = false;
};

struct State {
  std::mutex mutex;
  /// The process that started the driver.
  int process = 0;
  std::deque<CUctx_st> contexts;
  std::deque<CUctx_st> green_contexts;
  bool holding = false;
  std::map<CUdeviceptr, Allocation, std::greater<>> allocations;
  std::set<CUstream_st*> capturing;
  unsigned long long last_id = 0;
  Record record;
};

/// Never destroyed, as the library's static objects may call the driver at exit.
inline State& state = *new State;
inline thread_local std::vector<CUctx_st*> context_stack;
inline thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/// A call throws its CUresult when it fails.
inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;
}

inline CUctx_st& current() {
  require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  require(!context_stack.back()->destroyed, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  require(!context_stack.back()->ruined, CUDA_ERROR_ILLEGAL_ADDRESS);
  return *context_stack.back();
}

/// Memory is the device's, whichever of its contexts allocates it.
inline CUctx_st& current_device() { return state.contexts.at(current().device); }

inline CUstream_st& stream_of(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY ? current().default_stream : *stream;
}

inline void forbid_capture(CUstream_st& stream) {
  if (stream.capture) stream.capture->spoilt = true;
  require(!stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

/// For the calls that CUDA deems unsafe during a capture on any stream.
inline void obey_captures() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (CUstream_st* stream : state.capturing) {
    const Capture& capture = *stream->capture;
    const bool own = capture.thread == std::this_thread::get_id();
    if (own ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
            : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      forbid_capture(*stream);
    }
  }
}

inline void submit(CUstream handle, Node node) {
  CUstream_st& stream = stream_of(handle);
  if (!stream.capture) return node(stream);
  require(!stream.capture->spoilt, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  stream.capture->nodes.push_back(std::move(node));
}

inline void wait_for(const CUctx_st& context) {
  obey_captures();
  ++state.record.synchronisations;
  while (context.hung) std::this_thread::sleep_for(std::chrono::hours(1));
  require(!context.ruined, CUDA_ERROR_ILLEGAL_ADDRESS);
}

}  // namespace hotforge::fake
