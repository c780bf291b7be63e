// A stand-in for libcuda.so.1, for tests on machines with or without a GPU.
//
// A program that links the `fake_driver` target gets it in place of the real driver. Any other program gets
// it with LD_LIBRARY_PATH=FAKE_DRIVER_FOLDER, a macro that the target defines. These variables script it:
//
//   FAKE_CUDA_GPUS     names from known_gpus(), joined by commas; "h100,h100" by default
//   FAKE_CUDA_VERSION  the newest CUDA that it supports; 13000 by default. It loads no cubin
//                      of a later major version
//   FAKE_CUDA_MEMORY   bytes on each device; 80 GiB by default
//   FAKE_CUDA_MAPPING  0 for devices that cannot map memory
//   FAKE_CUDA_KERNELS  KERNEL=WHAT pairs joined by spaces, of which the last that matches counts. KERNEL is
//                      an entry point's name or the hash128() of a cubin. WHAT is microseconds a launch (100
//                      by default), "wrong" (it takes 1 and overwrites the first byte of its stream's last
//                      memset, such as an output's guard), "fault" (it ruins the context) or "hang"
//
// The first two are read once, and the others at each allocation and each look-up of an entry point.
//
// No kernel runs, so a check on the device passes unless the kernel is "wrong". Time is simulated. Device
// memory is host memory; to keep large tensors cheap, a memset or a copy within the device touches only its
// first and last 128 KiB. The driver's limits on launches, shared memory and tensor maps hold, and so do its
// rules on contexts, fork() and stream capture.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "driver/kernel.h"

namespace hotforge::fake {

struct Launch {
  std::string name;
  /// The hash128() of its cubin.
  std::string cubin;
  int device = 0;
  Stream stream = nullptr;
  driver::Grid grid;
  unsigned shared_bytes = 0;
  /// The bytes of each parameter.
  std::vector<std::string> params;

  template <class Params>
  [[nodiscard]] Params params_as(int index = 0) const {
    Params result{};
    std::memcpy(&result, params.at(index).data(), std::min(sizeof result, params.at(index).size()));
    return result;
  }
};

struct Record {
  bool started = false;
  /// Those made directly or into a capture. A graph's replays do not add to them.
  std::vector<Launch> launches;
  /// Calls that wait for the device.
  int synchronisations = 0;
  int modules_unloaded = 0;
  int allocations = 0;
  int modules_loaded = 0;
  int event_queries = 0;
  /// Attempts to free or unload what a device reset had already taken.
  int stale_releases = 0;
  /// Of all devices. reset() leaves it.
  std::size_t bytes_in_use = 0;
};

/// What this process has done since reset().
HOTFORGE_API Record record();
/// Also mends ruined contexts.
HOTFORGE_API void reset();

/// As cudaDeviceReset.
HOTFORGE_API void reset_device(int device);
/// A stream of a new green context on device 0.
HOTFORGE_API Stream green_stream(int sms, int cluster_blocks);
/// While this is set, the events that are recorded have not passed, as if the GPU were still busy.
HOTFORGE_API void hold_events(bool hold);

}  // namespace hotforge::fake
