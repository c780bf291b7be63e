#include "call.h"

#include <fmt/core.h>
#include <nanobind/stl/string_view.h>

#include "driver/context.h"
#include "driver/stream.h"
#include "errors.h"
#include "runtime.h"

namespace hotforge::python {
namespace {

[[noreturn]] void refuse_call(const char* function, const std::string& fault) {
  throw nb::type_error(fmt::format("{}() {}", function, fault).c_str());
}

// A capture runs nothing, and any wait would spoil it.
void wait_for(int device, Stream stream, Stream unless_capturing) {
  const nb::gil_scoped_release unlocked;
  const driver::ContextScope entered(driver::Context::for_device(device).for_stream(stream));
  if (!driver::capture_id(unless_capturing)) driver::synchronize(stream);
}

}  // namespace

Call::Call(const char* function, std::span<const std::string_view> required, const nb::args& args,
           const nb::kwargs& kwargs, std::size_t optional)
    : function_(function) {
  if (args.size() > required.size()) {
    refuse_call(function,
                fmt::format("takes {} positional arguments but {} were given; pass the rest by name",
                            required.size(), args.size()));
  }
  arguments_.reserve(args.size() + kwargs.size());
  for (const nb::handle value : args) arguments_.push_back({required[arguments_.size()], value});
  for (const auto [key, value] : kwargs) {
    const auto name = nb::cast<std::string_view>(key);
    if (find(name) != nullptr) refuse_call(function, fmt::format("got multiple values for '{}'", name));
    arguments_.push_back({name, value});
  }
  for (const std::string_view name : required.first(required.size() - optional)) {
    if (!object(name)) refuse_call(function, fmt::format("is missing the tensor '{}'", name));
  }
  first_ = object(required[0]);
  const nb::handle stream = object("stream");
  stream_given_ = stream.is_valid();
  stream_ = stream_given_ ? read_stream(stream) : current_stream(required[0], first_);
}

Call::Argument* Call::find(std::string_view name) {
  for (Argument& argument : arguments_) {
    if (argument.name == name) return &argument;
  }
  return nullptr;
}

nb::handle Call::object(std::string_view name) {
  Argument* const argument = find(name);
  if (argument == nullptr) return {};
  argument->used = true;
  return argument->value.is_none() ? nb::handle() : argument->value;
}

Tensor Call::hold(std::string_view name, nb::handle tensor) {
  HeldTensor held = read_tensor(name, tensor, stream_);
  if (!held.owner.is(tensor)) owners_.push_back(std::move(held.owner));
  const bool same_device = device_ < 0 || device_ == held.view.device;
  if (device_ < 0) device_ = held.view.device;
  if (!held.stream_ordered) {
    waits_ = true;
  } else if (!stream_given_ && same_device && !same_library(tensor, first_)) {
    await_library(name, tensor);
  }
  return held.view;
}

void Call::await_library(std::string_view name, nb::handle tensor) {
  const Stream own = current_stream(name, tensor);
  if (own == stream_) return;
  wait_for(device_, own, stream_);
  waits_ = true;
}

void Call::launched(OwnedRuntime* runtime) const {
  if (runtime != nullptr) runtime->launched(device_, stream_);
  if (waits_) wait_for(device_, stream_, stream_);
}

Tensor Call::tensor(std::string_view name) {
  const nb::handle value = object(name);
  return value ? hold(name, value) : Tensor();
}

bool Call::flag(std::string_view name) {
  const nb::handle value = object(name);
  return value && static_cast<bool>(nb::bool_(value));
}

std::int64_t Call::integer(std::string_view name) {
  const nb::handle value = object(name);
  return value ? convert<std::int64_t>(name, value, "a whole number") : 0;
}

std::optional<float> Call::number(std::string_view name) {
  const nb::handle value = object(name);
  if (!value) return std::nullopt;
  return static_cast<float>(convert<double>(name, value, "a number"));
}

nb::object Call::output(std::string_view name, Tensor& view, std::span<const std::int64_t> shape,
                        nb::handle dtype) {
  nb::object result = nb::borrow(object(name));
  if (!result) {
    result = allocate(name, first_, shape, dtype, stream_given_ ? std::optional(stream_) : std::nullopt);
    owners_.push_back(result);
  }
  view = hold(name, result);
  return result;
}

Workspace Call::workspace() {
  const Tensor memory = tensor("workspace");
  if (!memory) return {};
  if (memory.rank != 1 || memory.strides[0] != 1) {
    refuse(fmt::format("workspace has {} dimensions and a first stride of {}; pass a contiguous 1-D tensor",
                       memory.rank, memory.strides[0]));
  }
  return {memory.data, static_cast<std::size_t>(memory.shape[0]) * size_of(memory.dtype)};
}

CallOptions Call::options() {
  CallOptions options;
  if (const nb::handle config = object("config")) options.pins = read_config(config);
  if (const nb::handle runtime = object("runtime")) {
    runtime_ = read_owned_runtime(runtime);
    options.runtime = runtime_->for_kernels();
  }
  options.workspace = workspace();
  return options;
}

void Call::finish() const {
  for (const Argument& argument : arguments_) {
    if (!argument.used) {
      refuse_call(function_, fmt::format("got an unexpected keyword argument '{}'", argument.name));
    }
  }
}

}  // namespace hotforge::python
