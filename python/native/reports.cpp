#include "reports.h"

#include <span>

namespace hotforge::python {
namespace {

namespace nb = nanobind;

nb::object report(const Trial& trial);
nb::object report(const Search& search);
nb::object report(const Miss& miss);
nb::object report(const KernelResources& resources);
nb::object report(const Inspection& inspection);
nb::object report(const Measurement& measurement);
nb::object report(const SystemInfo::Device& device);
nb::object report(const CacheListing::Tuning& tuning);
nb::object report(const CacheListing::Kernel& kernel);

// Text may quote a path or a cache file's row, and neither need be UTF-8.
nb::object report(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

template <class Value>
nb::object to_python(const Value& value) {
  if constexpr (std::is_arithmetic_v<Value> || std::is_base_of_v<nb::handle, Value>) {
    return nb::cast(value);
  } else if constexpr (requires { report(value); }) {
    return report(value);
  } else {
    nb::list items;
    for (const auto& item : value) items.append(to_python(item));
    return items;
  }
}

// Takes the dataclass's fields in its own order.
nb::object make(const char* name, const auto&... fields) {
  return nb::module_::import_("hotforge._reports").attr(name)(to_python(fields)...);
}

nb::object report(const Trial& t) { return make("Trial", t.config, t.status, t.time_us, t.detail); }

nb::object report(const Search& s) {
  return make("Search", s.id, to_string(s.status), s.config, s.time_us, s.default_us, s.detail, s.trials,
              s.provisional);
}

nb::object report(const Miss& m) { return make("Miss", m.id, m.sizes, m.config, m.key); }

nb::object report(const KernelResources& r) {
  return make("KernelResources", r.name, r.registers, r.spill_bytes, r.stack_bytes, r.static_shared_bytes,
              r.serialised);
}

nb::object report(const Inspection& i) {
  return make("Inspection", i.id, i.config, to_string(i.origin), i.key, i.text, i.resources, i.trials);
}

nb::object report(const Measurement& m) {
  return make("Measurement", m.id, m.config, to_string(m.origin), m.ok, m.detail, m.error, m.time_us,
              m.min_us, m.max_us, m.flops, m.bytes);
}

nb::object report(const SystemInfo::Device& d) { return make("Device", d.model, d.architecture, d.sms); }

nb::object report(const CacheListing::Tuning& t) {
  return make("CachedTuning", t.op, t.variant, t.sizes, t.gpu, t.config, t.time_us, t.default_us, t.stale);
}

nb::object report(const CacheListing::Kernel& k) {
  return make("CachedKernel", k.key, k.name, k.architecture, k.nvrtc, k.bytes, k.has_ptx, k.stale);
}

}  // namespace

nb::object report(const PrewarmProgress& p) {
  constexpr std::array kStages{"planning", "compiling", "tuning"};
  return make("PrewarmProgress", kStages.at(static_cast<std::size_t>(p.stage)), p.done, p.total,
              p.seconds_left, p.activity, p.finished != nullptr ? report(*p.finished) : nb::none());
}

nb::object report(const PrewarmReport& r) {
  return make("PrewarmReport", r.gpu, r.compiled, r.cached, r.tuned, r.buckets, r.complete, r.searches);
}

nb::object report(const PreloadReport& r) {
  return make("PreloadReport", r.kernels, r.compiled, r.workspace_bytes);
}

nb::object report(const Coverage& c) { return make("Coverage", c.buckets, c.kernels, c.misses, c.uncovered); }

nb::object report(const std::vector<Inspection>& inspections) { return to_python(inspections); }

nb::object report(const std::vector<Measurement>& measurements) { return to_python(measurements); }

nb::object report(const SystemInfo& i) {
  return make("SystemInfo", i.driver, i.nvrtc, i.nvrtc_path, i.gpus, i.missing);
}

nb::object report(const CacheCounts& c) { return make("CacheCounts", c.kernels, c.tunings, c.trials); }

nb::object report(const CacheListing& l) {
  return make("CacheListing", l.bytes, l.tunings, l.kernels, l.trials);
}

nb::object report(const CacheVerdict& v) { return make("CacheVerdict", report(v.checked), v.faults); }

nb::object report(const QTmaLayout& l, nb::handle map) {
  return make("QTma", std::span(l.dims).first(l.rank), std::span(l.byte_strides).first(l.rank - 1),
              std::span(l.box).first(l.rank), l.copies_per_stage, l.copy_bytes, map);
}

}  // namespace hotforge::python
