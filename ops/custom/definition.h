// A user's kernel, checked, with the names in its spec resolved.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "hotforge/kernel.h"
#include "jit/source.h"

namespace hotforge::custom {

using Kind = Kernel::Kind;

inline constexpr std::size_t kMaxArguments = 32;
inline constexpr std::size_t kMaxDescriptors = 8;
inline constexpr std::size_t kMaxTypes = 8;
inline constexpr std::size_t kMaxNumbers = 64;
/// Of constants and sizes together, which must fit a Signature.
inline constexpr std::size_t kMaxKeyed = 20;
inline constexpr std::size_t kMaxSettings = 32;
inline constexpr std::size_t kMaxConfigs = 10'000;
inline constexpr std::int64_t kMaxSize = std::int64_t{1} << 40;

/// An index that points nowhere.
inline constexpr int kNone = -1;
/// For a grid's axis: the GPU's count of SMs.
inline constexpr int kSms = -2;

constexpr bool is_tensor(Kind kind) { return kind < Kind::scalar; }
constexpr bool is_written(Kind kind) { return is_tensor(kind) && kind != Kind::input; }
/// Whether the caller gives it values.
constexpr bool is_read(Kind kind) { return kind == Kind::input || kind == Kind::inout; }
constexpr bool is_float(DType dtype) { return dtype <= DType::e4m3; }

/// A named dimension, a scalar, or both.
struct Number {
  std::string name;
  DType dtype = DType::i64;
  std::int64_t least = INT64_MIN;
  std::int64_t most = INT64_MAX;
  bool constant = false;
  std::optional<Kernel::Value> default_value;
};

/// An argument of the spec. Its indices are into the Definition's lists.
struct Parameter : Kernel::Argument {
  struct Dimension {
    /// kNone for a fixed size.
    int number = kNone;
    std::int64_t size = 0;
    /// Whether its stride is the caller's to choose, as a stride argument or a descriptor tells the kernel.
    bool free = false;
  };

  [[nodiscard]] bool has_descriptor() const { return tma || q_tma; }

  /// A type variable, or else kNone and a dtype.
  int type = kNone;
  DType fixed_dtype = DType::f32;
  std::vector<Dimension> dimensions;
  /// A scalar's.
  int number = kNone;
  /// A stride's.
  int tensor = kNone;
  /// Its place among a call's values, if a call passes it.
  int position = kNone;
  /// False for a scalar that is compiled in.
  bool in_kernel = true;
};

/// Which of a spec's __global__ functions.
enum class Role { kernel, reference, setup };

struct Definition : std::enable_shared_from_this<Definition> {
  [[nodiscard]] const Kernel::Launch& launch(Role role) const {
    return role == Role::kernel ? spec.launch : role == Role::reference ? *spec.reference : *spec.setup;
  }
  /// kNone if there is no such number.
  [[nodiscard]] int find(std::string_view name) const;
  /// The number behind a grid's axis, kSms or kNone.
  [[nodiscard]] int size_of(const Kernel::Blocks& blocks) const;

  /// It holds all its texts, and names no file to read.
  Kernel::Spec spec;
  std::vector<Parameter> parameters;
  /// The parameters that a call passes.
  std::vector<int> passed;
  /// "x, out, eps"
  std::string passed_names;
  std::vector<std::string> types;
  std::vector<Number> numbers;
  std::vector<int> constants;
  std::vector<int> sizes;
  /// The numbers that, when 0, leave the kernel no blocks.
  std::vector<int> grid_sizes;
  /// The source and its includes as NVRTC gets them, the source first.
  std::vector<jit::Header> headers;
  /// Of the whole spec but the budget.
  std::uint64_t digest = 0;
  /// The same without the settings' other values: all on which a binary's verdict depends.
  std::uint64_t check_digest = 0;
};

/// Reads the spec's files, and refuses what is wrong with it.
std::shared_ptr<const Definition> define(Kernel::Spec spec);

}  // namespace hotforge::custom
