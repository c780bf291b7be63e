// CUDA C++ to cubins, through NVRTC.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "jit/report.h"
#include "jit/source.h"

namespace hotforge::jit {

struct Options {
  /// From Gpu::target(): "sm_90a".
  std::string target;
  /// Defines HOTFORGE_WATCHDOG, under which a barrier that never completes traps.
  bool watchdog = false;
  /// From Gpu::cuda. It chooses among the NVRTCs installed, and is no part of a key.
  int cuda = 0;
};

struct Compiled {
  std::string cubin;
  std::string ptx;
  /// read_report() gives `report` back from this.
  std::string log;
  /// NVRTC's version: "13.0".
  std::string compiler;
  Report report;
};

/// Immutable, cheap to copy and thread-safe. Only compile() loads NVRTC.
class Compiler {
 public:
  /// Reads every .cuh file under a `templates` folder, now, as "templates/" and its path within.
  static Compiler from_folder(const std::string& folder);
  explicit Compiler(std::vector<Header> templates);

  /// The hash of all the templates.
  [[nodiscard]] const std::string& digest() const;

  /// The hash of all that NVRTC would be given: the source, the headers it reaches and the options.
  [[nodiscard]] std::string key(const Source& source, const Options& options) const;

  /// Throws ErrorKind::compile with the log and the source line, or ErrorKind::unavailable.
  [[nodiscard]] Compiled compile(const Source& source, const Options& options) const;

 private:
  struct Templates;
  std::shared_ptr<const Templates> templates_;
};

/// The source and its generated headers as one text, for people to read.
std::string listing(const Source& source);
/// The source that has this listing.
Source from_listing(std::string name, std::string_view listing);

}  // namespace hotforge::jit
