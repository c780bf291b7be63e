// Copying rows from one cache to another, for export, merge and repair.
#pragma once

#include "cache/database.h"
#include "cache/maintenance.h"

namespace hotforge::cache {

/// Whose tunings and trials come first, where both have some for one search.
enum class Precedence { destination, source };

/// Copies the sound rows that `options` chooses, and every verdict. Adds to `added` what it wrote.
void copy_rows(const Database& from, Database& into, Precedence precedence, const ExportOptions& options,
               Counts& added);

/// Warns if reading has passed over damaged rows.
void warn_of_damage(const Database& database);

}  // namespace hotforge::cache
