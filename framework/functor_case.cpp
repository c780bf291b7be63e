#include "framework/functor_case.h"

#include <bit>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/tensor.h"
#include "framework/case_reader.h"

namespace hotforge {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();

void bind_pointer(Functor& functor, const std::string& name, Tensor tensor, bool writable) {
  // A functor does its own indexing, so the stand-in for a view with gaps must span them too.
  std::int64_t extent = 1;
  for (int i = 0; i < tensor.rank; ++i) extent += (tensor.shape[i] - 1) * tensor.strides[i];
  if (elements(tensor) > 0 && extent > elements(tensor)) tensor = Tensor(tensor.data, tensor.dtype, {extent});
  writable ? functor.bind_output(name, without_memory(tensor)) : functor.bind(name, without_memory(tensor));
}

Tensor read_shape(const Json& shape, const std::string& name) {
  Tensor tensor;
  std::int64_t count = 1;
  const bool listed = shape.is_array() && !shape.empty() && shape.size() <= Tensor::kMaxRank;
  for (const Json& size : shape) {
    if (!listed || !size.is_number_integer() || size < 0 || size > std::int64_t{1} << 40 ||
        __builtin_mul_overflow(count, size.get<std::int64_t>(), &count)) {
      tensor.rank = 0;
      break;
    }
    tensor.shape[tensor.rank++] = size;
  }
  if (!tensor)
    refuse("functor field {} has a bad shape; write a list of 1 to {} sizes", name, Tensor::kMaxRank);
  return tensor;
}

void read_field(Functor& functor, const Json& object) {
  CaseReader reader(object);
  const std::string name = reader.text("name");
  if (reader.has("shape")) {
    Tensor tensor = read_shape(reader.value("shape"), name);
    tensor.dtype = reader.dtype("dtype",
                                {DType::f16, DType::bf16, DType::f32, DType::e4m3, DType::u8, DType::i32,
                                 DType::u32, DType::i64, DType::boolean},
                                DType::f32);
    bind_pointer(functor, name, tensor, reader.flag("output"));
  } else if (const DType dtype = reader.dtype("dtype", {DType::f32, DType::i32, DType::i64}, DType::f32);
             dtype == DType::f32) {
    functor.bind(name, static_cast<float>(reader.real("value", -kLargest, kLargest, 0)));
  } else if (dtype == DType::i32) {
    functor.bind(
        name, reader.integer("value", std::numeric_limits<int>::min(), std::numeric_limits<int>::max(), 0));
  } else {
    const Json& value = reader.value("value");
    if (!value.is_number_integer())
      refuse("functor field {} has a {} as its value; write a whole number", name, value.type_name());
    functor.bind(name, value.get<std::int64_t>());
  }
  reader.finish();
}

}  // namespace

Tensor without_memory(Tensor tensor) {
  // Not null, since a null pointer is refused wherever a tensor is bound.
  alignas(16) static char nowhere = 0;
  tensor.data = &nowhere;
  tensor.device = -1;
  return tensor;
}

Functor without_memory(const Functor& functor) {
  Functor result = functor;
  for (const Functor::Field& field : functor.fields()) {
    if (field.tensor) bind_pointer(result, field.name, field.tensor, field.writable);
  }
  return result;
}

Json write_functor(const Functor& functor) {
  Json fields = Json::array();
  for (const Functor::Field& field : functor.fields()) {
    Json entry{{"name", field.name}, {"dtype", to_string(field.dtype)}};
    if (field.tensor) {
      entry["shape"] =
          std::vector(field.tensor.shape.begin(), field.tensor.shape.begin() + field.tensor.rank);
      if (field.writable) entry["output"] = true;
    } else if (field.dtype == DType::f32) {
      // JSON has no infinity or NaN, and the value only steers the tuner's runs.
      const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(field.bits));
      entry["value"] = std::fmax(std::fmin(value, kLargest), -kLargest);
    } else {
      entry["value"] = field.dtype == DType::i32 ? static_cast<std::int32_t>(field.bits)
                                                 : static_cast<std::int64_t>(field.bits);
    }
    fields.push_back(std::move(entry));
  }
  return {{"name", functor.name()}, {"source", functor.source()}, {"fields", std::move(fields)}};
}

Functor read_functor(const Json& object) {
  CaseReader reader(object);
  Functor functor(reader.text("name", "functor"), reader.text("source"));
  if (reader.has("fields")) {
    const Json& fields = reader.value("fields");
    if (!fields.is_array())
      refuse("a functor's fields are a {}; write a list of objects", fields.type_name());
    for (const Json& field : fields) read_field(functor, field);
  }
  reader.finish();
  return functor;
}

}  // namespace hotforge
