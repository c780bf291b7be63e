#include "runtime/kernel_store.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/parallel.h"
#include "framework/embedded.h"

namespace hotforge::detail {

const jit::Compiler& KernelStore::compiler() {
  const std::lock_guard lock(compiler_mutex_);
  if (!compiler_) {
    compiler_ = options_.templates.empty() ? jit::Compiler(embedded_templates())
                                           : jit::Compiler::from_folder(options_.templates);
  }
  return *compiler_;
}

jit::Options KernelStore::options_for(const Gpu& gpu) const {
  return {gpu.target(), options_.watchdog, gpu.cuda};
}

std::string KernelStore::key(const jit::Source& source, const Gpu& gpu) {
  return compiler().key(source, options_for(gpu));
}

bool KernelStore::is_current(const cache::BinaryEntry& entry) {
  if (!entry.target.starts_with("sm_")) return false;
  const jit::Source source = jit::from_listing(entry.name, entry.source);
  const auto gives = [&](bool watchdog) {
    return compiler().key(source, {entry.target, watchdog}) == entry.key;
  };
  return gives(false) || gives(true);
}

cache::Binary KernelStore::compile(const jit::Source& source, const Gpu& gpu, const std::string& key) {
  log::write(log::Level::info, fmt::format("compiling {} for {} ({})", source.name, gpu.target(), key));
  jit::Compiled compiled = compiler().compile(source, options_for(gpu));
  return {.key = key,
          .name = source.name,
          .target = gpu.target(),
          .compiler = std::move(compiled.compiler),
          .cubin = std::move(compiled.cubin),
          .ptx = std::move(compiled.ptx),
          .source = jit::listing(source),
          .log = std::move(compiled.log)};
}

Fetched KernelStore::fetch(const jit::Source& source, const Gpu& gpu, bool may_compile) {
  const std::string name = key(source, gpu);
  const auto [lock, held] = binaries_.lock({name, gpu.cuda});
  Fetched fetched{.binary = held.binary.lock()};
  if (fetched.binary) return fetched;

  const auto make = [&] {
    fetched.compiled = true;
    return compile(source, gpu, name);
  };
  std::optional<cache::Binary> binary =
      may_compile ? cache_.find_or_make(name, make, gpu.cuda) : cache_.find_binary(name, gpu.cuda);
  if (!binary) return fetched;
  held.binary = fetched.binary = std::make_shared<const cache::Binary>(std::move(*binary));
  if (fetched.compiled) ++compiles_;
  if (!std::exchange(held.counted, true) && !fetched.compiled) ++hits_;
  return fetched;
}

Fetched KernelStore::require(const jit::Source& source, const Gpu& gpu) {
  Fetched fetched = fetch(source, gpu, options_.mode != Mode::frozen);
  if (!fetched.binary) refuse_miss(source, gpu, source.name);
  return fetched;
}

void KernelStore::refuse_miss(const jit::Source& source, const Gpu& gpu, std::string_view what) {
  if (const std::optional<cache::Binary> newer = cache_.find_binary(key(source, gpu))) {
    fail(ErrorKind::not_cached,
         "the mode is frozen, and the cached {} kernel {} for {} is from NVRTC {}, which a CUDA {} driver "
         "cannot "
         "load; update the driver, or run `hotforge prewarm` under this one",
         gpu.target(), newer->key, what, newer->compiler, gpu.cuda / 1000);
  }
  std::string files = cache_.files().writable;
  for (const std::string& file : cache_.files().shipped) files += (files.empty() ? "" : ", ") + file;
  fail(ErrorKind::not_cached,
       "the mode is frozen, and no cache ({}) holds the {} kernel {} for {}; add it with `hotforge prewarm`, "
       "or set "
       "HOTFORGE_MODE=compile",
       files.empty() ? "none is set" : files, gpu.target(), key(source, gpu), what);
}

BinaryPtr KernelStore::find(const jit::Source& source, const Gpu& gpu) {
  return fetch(source, gpu, false).binary;
}

BinaryPtr KernelStore::get(const jit::Source& source, const Gpu& gpu) { return require(source, gpu).binary; }

std::vector<Fetched> KernelStore::get_all(std::span<const jit::Source> sources, const Gpu& gpu,
                                          const std::function<void(std::size_t, const Fetched&)>& done) {
  std::vector<Fetched> results(sources.size());
  std::mutex reporting;
  parallel_for(sources.size(), [&](std::size_t i) {
    try {
      results[i] = require(sources[i], gpu);
    } catch (const Error&) {
      results[i].error = std::current_exception();
    }
    const std::lock_guard lock(reporting);
    if (done) done(i, results[i]);
  });
  return results;
}

const driver::Module& KernelStore::load(const cache::Binary& binary, const driver::Context& context) {
  const auto [lock, module] = modules_.lock({&context, binary.key});
  if (!module) {
    const driver::ContextScope entered(context);
    module.emplace(binary.cubin, binary.compiler, binary.ptx);
  }
  return *module;
}

}  // namespace hotforge::detail
