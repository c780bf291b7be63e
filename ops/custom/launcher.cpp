#include "ops/custom/launcher.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/overlap.h"
#include "driver/tensor_map.h"
#include "ops/attention/q_tma.h"
#include "ops/custom/source.h"
#include "templates/common/portable.cuh"

namespace hotforge::custom {
namespace {

/// "ops::gemm" for "ops::gemm<T, 64>", and for a symbol that is one of its instances.
std::string bare_name(std::string name) {
  int status = 0;
  if (name.starts_with("_Z")) {
    const std::unique_ptr<char, decltype(&std::free)> demangled(
        abi::__cxa_demangle(name.c_str(), nullptr, nullptr, &status), &std::free);
    if (demangled) name = demangled.get();
  }
  for (const std::string_view noise : {"void ", "(anonymous namespace)::", " "}) {
    for (std::size_t at = name.find(noise); at != std::string::npos; at = name.find(noise))
      name.erase(at, noise.size());
  }
  return name.substr(0, name.find_first_of("<(")).substr(name.starts_with("::") ? 2 : 0);
}

std::string symbol_of(const std::string& entry, const driver::Symbols& symbols) {
  const std::string wanted = bare_name(entry);
  std::vector<std::string> found;
  std::ranges::copy_if(symbols.entry_points, std::back_inserter(found),
                       [&](const std::string& symbol) { return bare_name(symbol) == wanted; });
  if (found.size() != 1) {
    fail(ErrorKind::compile,
         "entry is \"{}\", and the source has {} __global__ functions named {}; give one its whole name, and "
         "instantiate no other",
         entry, found.size(), wanted);
  }
  return found.front();
}

class CustomLauncher final : public Launcher {
 public:
  CustomLauncher(const Binding& binding, Role role, const Gpu& gpu, const driver::Module& module)
      : d_(binding.definition->shared_from_this()), binding_(binding), role_(role), sms_(gpu.sms) {
    const Kernel::Launch& launch = d_->launch(role);
    std::string_view terms = module.symbols().variables.at(std::string(kTermsSymbol));
    const auto next = [&] {
      std::int64_t value = 0;
      terms = terms.substr(sizeof value);
      terms.copy(reinterpret_cast<char*>(&value), sizeof value);
      return static_cast<int>(value);
    };
    for (std::size_t i = 0; i < axes_.size(); ++i)
      axes_[i] = {i < launch.grid.size() ? d_->size_of(launch.grid[i]) : kNone, next(), next(), next(),
                  next()};
    kernel_ = module.kernel(symbol_of(launch.entry, module.symbols()).c_str(), next());
    for (const Parameter& p : d_->parameters) {
      if (!takes_descriptor(role, p)) continue;
      Descriptor& descriptor = descriptors_.emplace_back();
      if (p.q_tma) {
        descriptor.q = {next(), next(), next(), next() != 0, next() != 0, next()};
        continue;
      }
      descriptor.tiled.rank = static_cast<int>(p.shape.size());
      for (int i = descriptor.tiled.rank - 1; i >= 0; --i) descriptor.tiled.box[i] = next();
      const int swizzle = descriptor.tiled.swizzle = next();
      if (swizzle != 0 && swizzle != 32 && swizzle != 64 && swizzle != 128)
        refuse("the swizzle of {} is {}; use 0, 32, 64 or 128", p.name, swizzle);
    }
    const bool clustered = std::ranges::any_of(axes_, [](const Axis& axis) { return axis.cluster > 1; });
    if (gpu.arch < 90 && (clustered || !descriptors_.empty())) {
      refuse("{} has {}, which the {} lacks; run it on SM90 or later", launch.entry,
             clustered ? "clusters" : "TMA descriptors", gpu.model);
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }

  void launch(const void* args, Stream stream, std::byte* /*workspace*/) const override {
    const Call& call = *static_cast<const Call*>(args);
    if (!call.has_variant_of(binding_)) {
      refuse("the arguments are \"{}\" but the plan is for \"{}\"; prepare another plan", call.variant(),
             binding_.variant());
    }
    check_overlap(call);
    const auto& [x, y, z] = axes_;
    const driver::Grid grid{
        .blocks = {blocks(0, call), blocks(1, call), blocks(2, call)},
        .threads = static_cast<unsigned>(x.threads),
        .cluster = static_cast<unsigned>(x.cluster),
        .threads_yz = {static_cast<unsigned>(y.threads), static_cast<unsigned>(z.threads)},
        .cluster_yz = {static_cast<unsigned>(y.cluster), static_cast<unsigned>(z.cluster)}};
    if (std::ranges::count(grid.blocks, 0) > 0) return;

    // The host is little-endian, so a narrow scalar starts where its 64 bits do.
    std::array<const void*, kMaxArguments> values{};
    std::array<TensorMap, kMaxDescriptors> maps;
    std::size_t count = 0;
    std::size_t described = 0;
    for (std::size_t i = 0; i < d_->parameters.size(); ++i) {
      const Parameter& p = d_->parameters[i];
      if (takes_descriptor(role_, p)) {
        encode(p, descriptors_[described], *call.tensors[i], maps[described]);
        values[count++] = &maps[described++];
      } else if (is_tensor(p.kind)) {
        values[count++] = &call.tensors[i]->data;
      } else if (p.kind == Kind::stride) {
        values[count++] = &call.tensors[p.tensor]->strides[p.axis];
      } else if (p.in_kernel) {
        values[count++] = &call.numbers[p.number];
      }
    }
    kernel_.launch_with(grid, stream, values.data());
  }

 private:
  /// After `size`, in the order of terms_of().
  struct Axis {
    int size = kNone;
    int threads = 1;
    int cluster = 1;
    int per = 1;
    int times = 1;
  };

  /// One of the two, with no tensor yet.
  struct Descriptor {
    driver::TensorMapSpec tiled;
    QTmaOptions q;
  };

  void check_overlap(const Call& call) const {
    const std::vector<Parameter>& all = d_->parameters;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (!is_written(all[i].kind)) continue;
      const Written written(all[i].name, *call.tensors[i]);
      for (std::size_t other = 0; other < all.size(); ++other) {
        if (is_tensor(all[other].kind)) written.expect_apart(all[other].name, *call.tensors[other]);
      }
    }
  }

  [[nodiscard]] unsigned blocks(int index, const Call& call) const {
    const Axis& axis = axes_[index];
    const std::int64_t size = axis.size == kNone ? 1 : axis.size == kSms ? sms_ : call.numbers[axis.size];
    const std::int64_t most = index == 0 ? INT32_MAX : UINT16_MAX;
    const std::int64_t tiles = std::min(ceil_div<std::int64_t>(size, axis.per), most + 1);
    const auto count = round_up<std::int64_t>(tiles * axis.times, axis.cluster);
    if (count > most) {
      refuse("a size of {} gives axis {} of the grid more than its limit of {} blocks; split the call", size,
             index, most);
    }
    return static_cast<unsigned>(count);
  }

  static void encode(const Parameter& p, const Descriptor& descriptor, const Tensor& tensor, TensorMap& map) {
    if (p.q_tma) return attention::encode_q(tensor, q_tma_layout(tensor, descriptor.q), &map);
    driver::TensorMapSpec spec = descriptor.tiled;
    spec.base = tensor.data;
    spec.element_bytes = size_of(tensor.dtype);
    for (int i = 0; i < tensor.rank; ++i) {
      const int axis = tensor.rank - 1 - i;
      spec.dims[i] = tensor.shape[axis];
      // A dimension of size 1 may come with any stride, and TMA would refuse some.
      if (i > 0)
        spec.byte_strides[i - 1] = tensor.shape[axis] > 1 ? tensor.strides[axis] * spec.element_bytes : 16;
    }
    driver::encode(spec, &map);
  }

  std::shared_ptr<const Definition> d_;
  Binding binding_;
  Role role_;
  int sms_;
  std::array<Axis, 3> axes_;
  std::vector<Descriptor> descriptors_;
  driver::Kernel kernel_;
};

}  // namespace

std::unique_ptr<Launcher> launcher_of(const Binding& binding, Role role, const Gpu& gpu,
                                      const driver::Module& module) {
  return std::make_unique<CustomLauncher>(binding, role, gpu, module);
}

}  // namespace hotforge::custom
