// Searches as a picture.
#pragma once

#include <string>
#include <vector>

#include "hotforge/inspect.h"

namespace hotforge::cli {

/// One SVG image, with a row for each trial of each case: its config, its time as a bar, and why it lost.
std::string trials_svg(const std::vector<Inspection>& cases);

}  // namespace hotforge::cli
