// A Python call's values, read into its operation's argument struct as the operation's Interface directs.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "call.h"
#include "framework/interface.h"

namespace hotforge::python {

/// The order in which Python passes its values: the arguments and shorthands, then each result's dtype and
/// request keywords, then stream, workspace, config and runtime. None counts as absent.
struct Parameters {
  explicit Parameters(const Interface& interface);

  [[nodiscard]] const Argument& operator[](std::string_view name) const;

  const Interface& interface;
  std::vector<Argument> arguments;
  /// A dict for each, from which Python makes signatures and torch schemas.
  nb::list described;
  /// Of each argument; null if it is required.
  std::vector<nb::object> defaults;
  /// Where the results are, and `stream`.
  std::vector<std::size_t> results;
  std::size_t options = 0;
};

class Arguments {
 public:
  /// Allocates the results that the caller did not pass.
  Arguments(const Parameters& parameters, const nb::tuple& values);

  Call call;
  std::shared_ptr<void> args;
  CallOptions options;
  /// Null for the default runtime.
  std::shared_ptr<OwnedRuntime> runtime;
  /// What the call returns: None, a tensor, or a tuple of several.
  nb::object result = nb::none();

 private:
  void read(const Argument& argument, nb::handle value);
  void read_results(const nb::tuple& values);
  nb::object allocate(const Argument& argument, nb::handle dtype);
  void read_options(nb::handle workspace, nb::handle config, nb::handle owner);
  /// A tensor with only a shape; absent if `dims` do not apply.
  [[nodiscard]] Tensor shaped(const std::vector<Dim>& dims) const;

  const Parameters& parameters_;
};

}  // namespace hotforge::python
