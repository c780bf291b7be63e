#include "hotforge/functor.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/hash.h"
#include "base/tensor.h"
#include "base/text.h"

namespace hotforge {

struct Functor::Text {
  std::string name;
  std::string source;
  std::uint64_t digest;
};

namespace {

Functor::Field pointer_field(std::string_view name, const Tensor& tensor, bool writable) {
  if (!tensor || tensor.rank > Tensor::kMaxRank || (tensor.data == nullptr && elements(tensor) != 0)) {
    refuse("functor field {} is {} with no memory; bind a tensor on the device", name, describe(tensor));
  }
  return {std::string(name), tensor, tensor.dtype, reinterpret_cast<std::uintptr_t>(tensor.data), writable};
}

}  // namespace

Functor::Functor(std::string_view name, std::string_view source) {
  if (!is_identifier(name)) {
    refuse("functor name is \"{}\"; use up to {} letters, digits and underscores", name, kMaxIdentifier);
  }
  if (source.size() > kMaxSourceBytes) {
    refuse("functor {} has {} bytes of source; the limit is {}", name, source.size(), kMaxSourceBytes);
  }
  if (source.find('\0') != std::string_view::npos) {
    refuse("functor {} has a NUL byte in its source; save it as UTF-8, not UTF-16", name);
  }
  std::string text = plain_text(source);
  digest_ = hash64(text, hash64(name));
  text_ = std::make_shared<const Text>(Text{std::string(name), std::move(text), digest_});
}

Functor& Functor::bind(std::string_view name, const Tensor& tensor) {
  return store(pointer_field(name, tensor, false));
}

Functor& Functor::bind_output(std::string_view name, const Tensor& tensor) {
  return store(pointer_field(name, tensor, true));
}

Functor& Functor::bind(std::string_view name, std::int32_t value) {
  return store({std::string(name), {}, DType::i32, static_cast<std::uint32_t>(value)});
}

Functor& Functor::bind(std::string_view name, std::int64_t value) {
  return store({std::string(name), {}, DType::i64, static_cast<std::uint64_t>(value)});
}

Functor& Functor::bind(std::string_view name, float value) {
  return store({std::string(name), {}, DType::f32, std::bit_cast<std::uint32_t>(value)});
}

std::string_view Functor::name() const { return text_ ? text_->name : std::string_view(); }

std::string_view Functor::source() const { return text_ ? text_->source : std::string_view(); }

Functor& Functor::store(Field field) {
  if (!text_)
    refuse("field {} is bound to an empty functor; construct it with a name and source", field.name);
  if (!is_identifier(field.name)) {
    refuse("functor {} has a field named \"{}\"; use a C++ identifier of up to {} characters", name(),
           field.name, kMaxIdentifier);
  }
  const auto place = std::find_if(fields_.begin(), fields_.end(),
                                  [&](const Field& other) { return other.name >= field.name; });
  if (place != fields_.end() && place->name == field.name) {
    *place = std::move(field);
  } else if (fields_.size() == kMaxFields) {
    refuse("functor {} has {} fields before {}; pack some into a tensor", name(), kMaxFields, field.name);
  } else {
    fields_.insert(place, std::move(field));
  }
  digest_ = text_->digest;
  for (const Field& each : fields_) {
    const int type = static_cast<int>(each.dtype) * 4 + (each.tensor ? 2 : 0) + (each.writable ? 1 : 0);
    digest_ = hash64(each.name, digest_ + type);
  }
  return *this;
}

}  // namespace hotforge
