// Long work: its progress on standard error, and its end by a signal.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "hotforge/prewarm.h"

namespace hotforge::cli {

/// Gives `work` options that show its progress. `on_gpu` is the format of its last stage, such as "tuning
/// {}/{} cases". A signal stops the work in good order, warns `if_stopped` and ends the process; the result
/// is false if the process outlives that.
bool run_with_progress(PrewarmOptions options, std::string_view on_gpu, std::string_view if_stopped,
                       const std::function<void(const PrewarmOptions&)>& work);

/// How a search ended, in one line.
std::string outcome(const Search& search);

}  // namespace hotforge::cli
