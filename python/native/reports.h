// The library's result structs as the dataclasses of hotforge._reports.
#pragma once

#include <nanobind/nanobind.h>

#include "hotforge/hotforge.h"

namespace hotforge::python {

nanobind::object report(const PrewarmProgress& progress);
nanobind::object report(const PrewarmReport& prewarm);
nanobind::object report(const PreloadReport& preloaded);
nanobind::object report(const Coverage& coverage);
nanobind::object report(const std::vector<Inspection>& inspections);
nanobind::object report(const std::vector<Measurement>& measurements);
nanobind::object report(const SystemInfo& info);
nanobind::object report(const CacheCounts& counts);
nanobind::object report(const CacheListing& listing);
nanobind::object report(const CacheVerdict& verdict);
/// `map` is bytes or None.
nanobind::object report(const QTmaLayout& layout, nanobind::handle map);

}  // namespace hotforge::python
