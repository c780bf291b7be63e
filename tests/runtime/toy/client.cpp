// A user's process, set up by its environment alone. Each argument is a step:
//
//   VARIANT:SIZE  calls the toy operation, and prints "ENTRY_POINT ORIGIN CUBIN_HASH" for its launch
//   attention     the same for flash_attention
//   remove=FILE   deletes a file
//   full=BYTES    makes writes past that size of any file fail, as on a full disk
//   die=BYTES     makes such a write kill the process
//   confine       makes file permissions bind even root
//   fork          fails if anything has been started or opened, and leaves the other steps to a child
//
// The last line has the counters. An error is printed, and gives exit status 1.
#include <fmt/core.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "driver/buffer.h"
#include "hotforge/hotforge.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/runtime/toy/toy.h"
#include "tests/support/host.h"

namespace {

using namespace hotforge;
namespace fs = std::filesystem;

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

void print_launch(const Plan& plan) {
  const fake::Launch launch = fake::record().launches.back();
  fmt::print("{} {} {}\n", launch.name, to_string(plan.origin()), launch.cubin);
}

void call_toy(const std::string& step) {
  const testing::ToyArgs args{std::stoi(step.substr(step.find(':') + 1)), std::stoi(step)};
  toy(args, nullptr, {});
  print_launch(prepare(args, {}));
}

void call_attention() {
  const driver::Buffer memory(1 << 20);
  AttentionArgs args;
  args.q = args.k = args.v = Tensor(memory.data(), DType::bf16, {1, 512, 4, 64});
  args.out = Tensor(memory.data() + memory.size() / 2, DType::bf16, {1, 512, 4, 64});
  flash_attention(args);
  print_launch(prepare(args));
}

void limit_files(const std::string& bytes, bool fatal) {
  const rlimit limit{std::stoul(bytes), std::stoul(bytes)};
  require(setrlimit(RLIMIT_FSIZE, &limit) == 0 && prctl(PR_SET_DUMPABLE, 0) == 0, "cannot limit files");
  std::signal(SIGXFSZ, fatal ? SIG_DFL : SIG_IGN);
}

void drop_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, 2> none{};
  require(syscall(SYS_capset, &header, none.data()) == 0, "cannot drop capabilities");
}

std::ptrdiff_t entries(const char* folder) { return std::distance(fs::directory_iterator(folder), {}); }

void continue_in_child() {
  const std::ptrdiff_t files = entries("/proc/self/fd");
  (void)Runtime::global().counters();
  require(!fake::record().started, "the driver has started");
  require(entries("/proc/self/task") == 1, "a thread has started");
  require(entries("/proc/self/fd") == files, "a file is open");
  require(!fs::exists(RuntimeOptions::from_environment().cache), "the cache has been made");
  require(testing::read_file("/proc/self/maps").find("libnvrtc") == std::string::npos, "NVRTC is loaded");
  if (const pid_t child = fork(); child != 0) {
    int status = 0;
    waitpid(child, &status, 0);
    std::_Exit(status == 0 ? 0 : 1);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  for (const std::string step : std::span(argv + 1, argc - 1)) {
    const std::string value = step.substr(step.find('=') + 1);
    if (step == "attention") {
      call_attention();
    } else if (step.starts_with("remove=")) {
      require(fs::remove_all(value) > 0, "there is nothing to remove");
    } else if (step.starts_with("full=") || step.starts_with("die=")) {
      limit_files(value, step.starts_with("die="));
    } else if (step == "confine") {
      drop_capabilities();
    } else if (step == "fork") {
      continue_in_child();
    } else {
      call_toy(step);
    }
  }
  const Counters counters = Runtime::global().counters();
  fmt::print("compiles={} hits={} tunings={}\n", counters.compiles, counters.hits, counters.tunings);
  return 0;
} catch (const std::exception& error) {
  fmt::print("error: {}\n", error.what());
  return 1;
}
