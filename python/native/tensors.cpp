#include "tensors.h"

#include <fmt/core.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include <unordered_map>

#include "errors.h"

namespace hotforge::python {
namespace {

using DLTensor = nb::dlpack::dltensor;

// The function table that a tensor type may offer as __dlpack_c_exchange_api__ (DLPack 1.3), which nanobind
// does not declare. It reads a tensor in tens of nanoseconds, where torch's __dlpack__ takes microseconds.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const void* older;
  std::array<const void*, 3> owning_conversions;
  int (*view)(PyObject* tensor, DLTensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, Stream* out);
};

// What is known about one tensor type. The objects come from hotforge._libraries.
struct Library {
  // Held so that no other type takes its address.
  nb::object type;
  const ExchangeTable* table = nullptr;
  nb::object adapter;
  nb::object empty;
  // Set for torch alone.
  nb::object gradients_enabled;
  bool knows_streams = false;
};

nb::object libraries() { return nb::module_::import_("hotforge._libraries"); }

const ExchangeTable* exchange_table(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return table->major == 1 && table->view != nullptr ? table : nullptr;
}

const Library& library_of(std::string_view name, nb::handle tensor) {
  // Guarded by the GIL. Never destroyed, as the interpreter is gone by then.
  static auto& known = *new std::unordered_map<PyObject*, Library>;
  const nb::handle type = tensor.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;

  if (!nb::hasattr(type, "__dlpack__")) refuse_type(name, tensor, "a CUDA tensor that supports DLPack");
  const nb::object adapter = libraries().attr("adapter_for")(tensor);
  Library library{nb::borrow(type), exchange_table(type), adapter, adapter.attr("empty"),
                  nb::getattr(adapter, "gradients_enabled", nb::handle())};
  library.knows_streams = library.table != nullptr || nb::cast<bool>(adapter.attr("knows_streams"));
  return known.try_emplace(type.ptr(), std::move(library)).first->second;
}

DType dtype_of(std::string_view name, nb::handle tensor, nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  constexpr std::array<std::pair<Code, DType>, 9> kCodes{{{Code::Bfloat, DType::bf16},
                                                          {Code::Float, DType::f16},
                                                          {Code::Int, DType::i32},
                                                          {Code::Float, DType::f32},
                                                          {Code::Float8_E4M3FN, DType::e4m3},
                                                          {Code::UInt, DType::u8},
                                                          {Code::UInt, DType::u32},
                                                          {Code::Int, DType::i64},
                                                          {Code::Bool, DType::boolean}}};
  for (const auto& [code, ours] : kCodes) {
    if (static_cast<Code>(dtype.code) == code && dtype.bits == 8 * size_of(ours) && dtype.lanes == 1) {
      return ours;
    }
  }
  refuse(fmt::format(
      "{} has dtype {}; convert it to fp16, bf16, fp32, e4m3, uint8, int32, uint32, int64 or bool", name,
      nb::str(nb::getattr(tensor, "dtype", nb::str("unknown"))).c_str()));
}

Tensor view_of(std::string_view name, nb::handle tensor, const DLTensor& from) {
  const std::int32_t where = from.device.device_type;
  if (where != nb::device::cuda::value && where != nb::device::cuda_managed::value) {
    refuse(fmt::format("{} is on {}; move it to a CUDA device", name,
                       nb::str(nb::getattr(tensor, "device", nb::str("another kind of device"))).c_str()));
  }
  if (from.ndim > Tensor::kMaxRank) {
    refuse(fmt::format("{} has {} dimensions; pass at most {}", name, from.ndim, Tensor::kMaxRank));
  }
  Tensor view;
  view.data = static_cast<std::byte*>(from.data) + from.byte_offset;
  view.dtype = dtype_of(name, tensor, from.dtype);
  view.device = from.device.device_id;
  view.rank = std::max(from.ndim, 1);
  view.shape[0] = view.strides[0] = 1;
  std::int64_t row_major = 1;
  for (int i = from.ndim - 1; i >= 0; --i) {
    view.shape[i] = from.shape[i];
    view.strides[i] = from.strides != nullptr ? from.strides[i] : row_major;
    row_major *= from.shape[i];
  }
  return view;
}

void refuse_gradient(std::string_view name, nb::handle tensor, const Library& library) {
  static const nb::handle attribute = PyUnicode_InternFromString("requires_grad");
  if (nb::getattr(tensor, attribute).is(Py_True) && library.gradients_enabled().is(Py_True)) {
    refuse(fmt::format("{} needs a gradient, and hotforge has no backward pass; use torch.no_grad()", name));
  }
}

DLTensor exchange(std::string_view name, const Library& library, nb::handle tensor) {
  DLTensor result;
  if (library.table->view(tensor.ptr(), &result) == 0) return result;
  // After its first line, torch's message is a C++ stack trace.
  const std::string cause = nb::str(nb::python_error().value()).c_str();
  refuse(fmt::format("{} cannot be read ({}); pass a strided CUDA tensor", name,
                     cause.substr(0, cause.find('\n'))));
}

// torch's like.new_empty(*shape). Going through the adapter would add a tenth to the usual call's time.
nb::object new_empty(nb::handle like, std::span<const std::int64_t> shape) {
  static const nb::handle method = PyUnicode_InternFromString("new_empty");
  const nb::object sizes = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(shape.size())));
  Py_ssize_t index = 0;
  for (const std::int64_t size : shape) PyTuple_SetItem(sizes.ptr(), index++, nb::int_(size).release().ptr());
  PyObject* const result = PyObject_CallObject(nb::getattr(like, method).ptr(), sizes.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::uintptr_t handle_of(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream); }

}  // namespace

HeldTensor read_tensor(std::string_view name, nb::handle tensor, Stream stream) {
  const Library& library = library_of(name, tensor);
  if (library.gradients_enabled) refuse_gradient(name, tensor, library);
  if (library.table != nullptr)
    return {view_of(name, tensor, exchange(name, library, tensor)), nb::borrow(tensor), true};

  // The capsule is never consumed, so its own destructor releases the tensor.
  nb::object capsule = library.adapter.attr("export")(tensor, handle_of(stream));
  const auto* exported = static_cast<const DLTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (exported == nullptr) throw nb::python_error();
  Tensor view = view_of(name, tensor, *exported);
  if (view.dtype == DType::u8 && library.adapter.attr("hides_e4m3")(tensor).is(Py_True))
    view.dtype = DType::e4m3;
  return {view, std::move(capsule), library.knows_streams};
}

bool same_library(nb::handle a, nb::handle b) {
  return a.type().is(b.type()) ||
         (library_of("", a).gradients_enabled && library_of("", b).gradients_enabled);
}

Stream current_stream(std::string_view name, nb::handle tensor) {
  const Library& library = library_of(name, tensor);
  if (library.table == nullptr) return read_stream(library.adapter.attr("current_stream")(tensor));

  const nb::dlpack::device device = exchange(name, library, tensor).device;
  Stream stream = nullptr;
  if (device.device_type != nb::device::cpu::value &&
      library.table->current_stream(device.device_type, device.device_id, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

Stream read_stream(nb::handle stream) {
  const nb::object handle =
      nb::isinstance<nb::int_>(stream) ? nb::borrow(stream) : libraries().attr("stream_handle")(stream);
  return reinterpret_cast<Stream>(convert<std::uintptr_t>("stream", handle, "a CUDA stream or its handle"));
}

nb::object dtype_name(std::optional<DType> dtype) {
  constexpr std::array kNames{"float16", "bfloat16", "float32", "float8_e4m3fn", "uint8",
                              "int32",   "uint32",   "int64",   "bool"};
  if (!dtype) return nb::none();
  return nb::str(kNames.at(static_cast<std::size_t>(*dtype)));
}

nb::object float_name(std::string_view keyword, nb::handle dtype) {
  return libraries().attr("float_name")(keyword, dtype);
}

nb::object allocate(std::string_view name, nb::handle like, std::span<const std::int64_t> shape,
                    nb::handle dtype, std::optional<Stream> stream) {
  const Library& library = library_of(name, like);
  if (library.gradients_enabled && dtype.is_none() && !stream) return new_empty(like, shape);
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  const nb::object on = stream ? nb::object(nb::int_(handle_of(*stream))) : nb::none();
  nb::object result = library.empty(like, sizes, dtype, on);
  if (result.is_none()) {
    refuse(fmt::format("{0} is absent, and hotforge cannot allocate a {1}; pass {0}", name,
                       nb::inst_name(like).c_str()));
  }
  return result;
}

}  // namespace hotforge::python
