// Finds a repeated call's plan.
#pragma once

#include <memory>
#include <optional>
#include <shared_mutex>
#include <string_view>
#include <unordered_map>

#include "driver/context.h"
#include "framework/operation.h"

namespace hotforge::detail {

/// What tells calls apart, but for their pins.
struct CallKey {
  const Operation* operation = nullptr;
  const driver::Context* context = nullptr;
  Signature signature{};
  /// The family that the entry point is held to, if any. A literal.
  std::string_view family;

  bool operator==(const CallKey&) const = default;
};

/// Thread-safe. Finding allocates nothing.
class PlanTable {
 public:
  struct Found {
    const PlanState* plan = nullptr;
    /// Made under capture, when it could not be tuned.
    bool awaits_tuning = false;
  };

  [[nodiscard]] Found find(const CallKey& key, const Config& pins) const;
  void store(const CallKey& key, const Config& pins, Found found);
  /// Makes calls look their configs up again, unless those were pinned or tuned.
  void drop_guesses();

 private:
  struct Entry {
    CallKey key;
    Config pins;
    Found found;
  };

  mutable std::shared_mutex mutex_;
  /// By the hash of the signature.
  std::unordered_multimap<std::uint64_t, Entry> entries_;
};

}  // namespace hotforge::detail
