// The model types that the reader has been checked on, which types.json lists. tests/python/test_models.py
// compares each with its class in transformers.
//
// An entry of "text" or "vision" has:
//   defaults  the keys that shape its calls, with the value for a file that omits one. Where a class has a
//             behaviour built in, the key that others use for it is here too. Null is a key with no default.
//   ignores   wildcards for keys that its files hold and that change no call.
//   quirks    behaviour that no key describes.
// An entry of "multimodal" gives the types of a text_config and a vision_config that do not name their own.
// "aliases" are text types that engines run with another type's code.
// "keys" has lists of wildcards:
//   suspect   may change attention, so is named unless something else here knows it. The key is matched with
//             an underscore at each end, so "*_mla_*" finds a whole word.
//   common    is read, and means the same in every type.
//   usual     is read in its usual sense for a type that is not listed, and so is named anyway.
//   harmless  acts before or after attention, or on its scale, which is not compiled in.
#pragma once

#include <string>
#include <string_view>

#include "framework/case_reader.h"

namespace hotforge::workload {

enum class Part { text, vision, multimodal };

/// A multimodal type's name stands for that of its part. Null if the type is not listed.
const Json* find_type(Part part, const std::string& name);

/// Whether a class's name, such as Qwen3ForCausalLM, is that of a listed type with a usual head.
bool is_checked_class(std::string_view name);

/// Whether a key is in that list of "keys".
bool is_listed_key(const char* list, std::string_view key);

/// Whether `text` fits a pattern of the shell's wildcards; or any of a list of them.
bool matches(std::string_view pattern, std::string_view text);
bool matches_any(const Json& patterns, std::string_view text);

/// types.json, as it was when the library was built.
std::string_view model_types_text();

}  // namespace hotforge::workload
