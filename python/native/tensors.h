// Python tensors as hotforge::Tensor, through DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "hotforge/tensor.h"

namespace hotforge::python {

namespace nb = nanobind;

/// A view, and the object that keeps its memory alive.
struct HeldTensor {
  Tensor view;
  nb::object owner;
  /// Whether its library does its work, and reuses its memory, in the order of current_stream().
  bool stream_ordered = false;
};

/// Refuses all but CUDA tensors, naming the argument as `name`. A 0-d tensor is read as shape [1].
/// `stream` is where the tensor will be used, for libraries that do their work on a hidden one.
HeldTensor read_tensor(std::string_view name, nb::handle tensor, Stream stream = nullptr);

/// For two tensors that have been read.
bool same_library(nb::handle a, nb::handle b);

/// The current stream of the tensor's library, on the tensor's device.
Stream current_stream(std::string_view name, nb::handle tensor);

/// Reads an integer handle, or the stream object of any library.
Stream read_stream(nb::handle stream);

/// As torch and NumPy name it; None for no dtype.
nb::object dtype_name(std::optional<DType> dtype);

/// The name that torch and NumPy share for a float dtype, given as text or as any library's dtype.
nb::object float_name(std::string_view keyword, nb::handle dtype);

/// An uninitialised tensor from the library and device of `like`, for use on `stream` (by default the current
/// one). `dtype` is such a name, or None for that of `like`.
nb::object allocate(std::string_view name, nb::handle like, std::span<const std::int64_t> shape,
                    nb::handle dtype, std::optional<Stream> stream);

}  // namespace hotforge::python
