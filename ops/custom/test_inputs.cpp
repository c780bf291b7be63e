#include "ops/custom/test_inputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <random>
#include <unordered_map>

#include "base/parallel.h"
#include "base/tensor.h"
#include "driver/stream.h"
#include "framework/test_data.h"
#include "ops/custom/launcher.h"
#include "ops/custom/source.h"
#include "runtime/workload/json_file.h"
#include "templates/custom/check_params.cuh"

namespace hotforge::custom {
namespace {

using workload::within;
using Fill = Kernel::Fill;

static_assert(static_cast<int>(Type::boolean) == static_cast<int>(DType::boolean));

/// Two units in the last place of the 16-bit types, one of e4m3's, and for fp32 what reordered sums may lose.
double default_rtol(DType dtype) {
  switch (dtype) {
    case DType::f16: return 0x1p-9;
    case DType::bf16: return 0x1p-6;
    case DType::f32: return 1e-4;
    case DType::e4m3: return 0x1p-3;
    default: return 0;
  }
}

bool is_index(DType dtype) { return dtype == DType::i32 || dtype == DType::u32 || dtype == DType::i64; }

/// One tensor argument. Its memory is flat: the tensor's elements, and any padding of its rows.
struct Operand {
  const Parameter* parameter = nullptr;
  /// With no memory.
  Tensor view;
  std::int64_t count = 0;
  /// The guarded memory of each set. Checks use the first.
  std::vector<Tensor> sets;
  /// What it holds before a launch, if that is not poison; and after one, if that is checked.
  Tensor before;
  Tensor after;
  double rtol = 0;
  double atol = 0;

  [[nodiscard]] Type type() const { return static_cast<Type>(view.dtype); }
  [[nodiscard]] std::size_t bytes() const { return count * size_of(view.dtype); }
};

class CustomInputs final : public TestInputs {
 public:
  CustomInputs(const Binding& binding, const Config& defaults, const TestSetup& setup)
      : d_(binding.definition->shared_from_this()),
        binding_(binding),
        stream_(setup.stream),
        data_(setup),
        summary_(sizeof(Summary)) {
    const Role answerer = d_->spec.reference ? Role::reference : Role::kernel;
    // A first call waits for all of these, so they compile side by side.
    std::vector<jit::Source> sources{{"custom_compare", "#include \"templates/custom/check.cuh\"\n"},
                                     TestData::source(),
                                     source_of(binding, defaults, answerer)};
    if (d_->spec.setup) sources.push_back(source_of(binding, defaults, Role::setup));
    parallel_for(sources.size(), [&](std::size_t i) { setup.load(sources[i]); });
    const driver::Module& module = setup.load(sources.front());
    fill_ = module.kernel("custom_fill");
    measure_ = module.kernel("custom_measure");
    compare_ = module.kernel("custom_compare");
    const auto load = [&](Role role) {
      return launcher_of(binding, role, setup.gpu, setup.load(source_of(binding, defaults, role)));
    };

    for (const Parameter& p : d_->parameters) {
      if (is_tensor(p.kind)) operands_.push_back(within(p.name, [&] { return lay_out(p); }));
    }
    add_set();
    for (const Operand& each : operands_) within(each.parameter->name, [&] { fill(each); });
    if (d_->spec.setup) run("the setup kernel", *load(Role::setup));
    for (Operand& each : operands_) {
      if (has_values(*each.parameter)) each.before = data_.clone(each.sets.front());
      if (each.parameter->kind == Kind::input) each.after = each.before;
    }
    while (data_.wants_set(bytes_of(binding))) add_set();
    plan_checks();
    take_answer(d_->spec.reference ? "the reference" : "the default config", *load(answerer));
  }

  [[nodiscard]] int copies() const override { return data_.copies(); }
  void launch(const Launcher& launcher, int copy, std::byte* workspace) const override {
    data_.launch(launcher, copy, workspace);
  }
  [[nodiscard]] Verdict check(const Launcher& launcher, std::byte* workspace) const override {
    return data_.check(launcher, workspace);
  }

 private:
  static bool has_values(const Parameter& p) { return is_read(p.kind) || p.fill; }

  /// Dense, but that a free stride is padded to its alignment, as the caller's must be.
  [[nodiscard]] Operand lay_out(const Parameter& p) const {
    Operand operand{&p, binding_.form_of(p), 1};
    Tensor& view = operand.view;
    for (int i = view.rank - 1; i >= 0; --i) {
      const bool pads = p.dimensions[i].free && i + 1 < view.rank;
      view.strides[i] =
          round_up<std::int64_t>(operand.count, pads ? std::max(p.align / size_of(view.dtype), 1) : 1);
      const auto tells = [&](const Parameter& other) { return other.of == p.name && other.axis == i; };
      if (view.strides[i] != operand.count && (d_->spec.reference || d_->spec.setup) &&
          std::ranges::none_of(d_->parameters, tells)) {
        refuse("dimension {} needs padding, of which only its descriptor tells; add a stride argument for it",
               i);
      }
      if (__builtin_mul_overflow(view.strides[i], view.shape[i], &operand.count) || operand.count > kMaxSize)
        fail(ErrorKind::out_of_memory, "test data of {} cannot fit on a GPU", describe(view));
    }
    return operand;
  }

  void add_set() {
    Call call{binding_};
    for (Operand& each : operands_) {
      Tensor& view = views_.emplace_back(each.view);
      view.data = each.sets.emplace_back(data_.output(view.dtype, {each.count})).data;
      call.tensors[each.parameter - d_->parameters.data()] = &view;
      restore(each, data_.copies());
    }
    data_.add_set(call);
  }

  void restore(const Operand& operand, int set) const {
    if (operand.before) driver::copy(operand.sets[set].data, operand.before.data, operand.bytes(), stream_);
  }

  [[nodiscard]] Fill fill_of(const Parameter& p, DType dtype) const {
    if (p.fill) return *p.fill;
    if (is_float(dtype)) return {};
    if (!is_index(dtype)) return {.kind = Fill::Kind::uniform, .high = dtype == DType::u8 ? 256 : 2};
    // Any guess could send the kernel out of bounds or into a race, and have a right config barred.
    if (!d_->spec.setup)
      refuse("it is {}, whose test values cannot be guessed; give it a fill", to_string(dtype));
    return {.deviation = 0};
  }

  void fill(const Operand& operand) const {
    const Parameter& p = *operand.parameter;
    if (!has_values(p) || operand.count == 0) return;
    const Fill fill = fill_of(p, operand.view.dtype);
    const auto seed = static_cast<u64>(&p - d_->parameters.data());
    FillParams params{
        operand.sets.front().data, operand.type(), operand.count, seed, false, fill.mean, fill.deviation};
    if (fill.kind != Fill::Kind::normal) {
      const auto value = [&](const Fill::Bound& bound) {
        const auto* name = std::get_if<std::string>(&bound);
        return name != nullptr ? static_cast<double>(binding_.numbers[d_->find(*name)])
                               : std::get<double>(bound);
      };
      params.uniform = true;
      params.offset = value(fill.low);
      params.scale = value(fill.high) - params.offset;
      const bool distinct = fill.kind == Fill::Kind::permutation;
      if (params.scale < (distinct ? static_cast<double>(elements(operand.view)) : 0) ||
          (params.scale == 0 && fill.kind == Fill::Kind::uniform)) {
        refuse("its fill is from {} to {}, which has no room for its {}values; widen that range",
               params.offset, value(fill.high),
               distinct ? fmt::format("{} distinct ", elements(operand.view)) : "");
      }
    }
    if (fill.kind == Fill::Kind::normal || fill.kind == Fill::Kind::uniform)
      return fill_.launch(TestData::grid_for(operand.count), stream_, &params);

    const auto low = static_cast<std::int64_t>(params.offset);
    const auto high = static_cast<std::int64_t>(params.offset + params.scale);
    upload(operand, ordered_values(fill.kind, low, high, elements(operand.view), seed));
  }

  void upload(const Operand& operand, const std::vector<std::int64_t>& values) const {
    const Tensor& view = operand.view;
    std::vector<std::byte> bytes(operand.bytes());
    for (std::int64_t index = 0; index < std::ssize(values); ++index) {
      std::int64_t place = 0;
      std::int64_t rest = index;
      for (int i = view.rank - 1; i >= 0; rest /= view.shape[i--])
        place += rest % view.shape[i] * view.strides[i];
      set_element(bytes.data(), operand.type(), place, static_cast<double>(values[index]));
    }
    driver::upload(operand.sets.front().data, bytes.data(), bytes.size(), stream_);
  }

  /// Every check starts from the same memory, so that no wrong config can spoil a later one's verdict.
  void reset() const {
    for (const Operand& each : operands_) {
      data_.poison(each.sets.front());
      restore(each, 0);
    }
  }

  void plan_checks() {
    data_.before_check([this] { reset(); });
    for (const Operand& each : operands_) {
      data_.expect([this, &each] { return compare(each); });
      // A length or a cursor that each launch advances would soon lead it out of bounds.
      if (each.parameter->kind == Kind::inout && is_index(each.view.dtype))
        data_.before_launch([this, &each](int set) { restore(each, set); });
    }
  }

  void run(std::string_view who, const Launcher& launcher) const {
    within(who, [&] {
      data_.launch(launcher, 0, nullptr);
      driver::synchronize(stream_);
    });
  }

  void take_answer(std::string_view who, const Launcher& reference) {
    reset();
    run(who, reference);
    for (Operand& each : operands_) {
      const Parameter& p = *each.parameter;
      if (p.kind != Kind::output && p.kind != Kind::inout) continue;
      each.after = data_.clone(each.sets.front());
      const Summary summary = summarise(measure_, each);
      const auto finite = static_cast<double>(each.count - static_cast<std::int64_t>(summary.not_finite));
      if (finite == 0 && each.count > 0) {
        refuse(
            "{} leaves no finite value in {}, so nothing can be checked; mend it, or give the inputs fills",
            who, p.name);
      }
      each.rtol = p.rtol.value_or(default_rtol(each.view.dtype));
      each.atol = p.atol.value_or(each.rtol * summary.magnitude / std::max(finite, 1.0));
    }
    // Against such an answer, right configs would be found wrong, and barred.
    if (const Verdict again = check(reference, nullptr); !again.ok) {
      refuse(
          "{} fails the check against its own answer: {}; mend it, widen the tolerance, or give fills that "
          "leave no race",
          who, again.detail);
    }
  }

  [[nodiscard]] Summary summarise(const driver::Kernel& kernel, const Operand& operand) const {
    const CheckParams params{operand.sets.front().data,
                             operand.after.data,
                             operand.type(),
                             operand.count,
                             operand.rtol,
                             operand.atol,
                             reinterpret_cast<Summary*>(summary_.data())};
    driver::fill(summary_.data(), 0, sizeof(Summary), stream_);
    kernel.launch(TestData::grid_for(operand.count), stream_, &params);
    Summary summary{};
    driver::download(&summary, summary_.data(), sizeof summary, stream_);
    return summary;
  }

  [[nodiscard]] Verdict compare(const Operand& operand) const {
    const Parameter& p = *operand.parameter;
    Verdict guards = data_.check_guards(p.name, operand.sets.front());
    if (!guards.ok || !operand.after) return guards;
    const u64 worst = summarise(compare_, operand).worst;
    const float share = test_data::share_in(worst);
    if (share <= 1) return {true, share};

    const std::int64_t index = test_data::index_in(worst);
    std::vector<std::int64_t> place;
    for (std::int64_t i = 0, rest = index; i < operand.view.rank; rest %= operand.view.strides[i++])
      place.push_back(rest / operand.view.strides[i]);
    const auto value = [&](const Tensor& memory) {
      const int size = size_of(memory.dtype);
      alignas(i64) std::array<std::byte, sizeof(i64)> bytes{};
      driver::download(bytes.data(), static_cast<const std::byte*>(memory.data) + index * size, size,
                       stream_);
      return element(bytes.data(), operand.type(), 0);
    };
    return {false, share,
            fmt::format("{}[{}] is {:.8g}, not {:.8g}{}", p.name, fmt::join(place, ", "),
                        value(operand.sets.front()), value(operand.after),
                        p.kind == Kind::input
                            ? ", and an input must not change"
                            : fmt::format(" (rtol {:.2g}, atol {:.2g})", operand.rtol, operand.atol))};
  }

  std::shared_ptr<const Definition> d_;
  Binding binding_;
  Stream stream_;
  TestData data_;
  driver::Buffer summary_;
  driver::Kernel fill_;
  driver::Kernel measure_;
  driver::Kernel compare_;
  std::vector<Operand> operands_;
  /// The sets' calls point to these.
  std::deque<Tensor> views_;
};

}  // namespace

double bytes_of(const Binding& binding) {
  double total = 0;
  for (const Parameter& p : binding.definition->parameters) {
    double bytes = is_tensor(p.kind) ? size_of(binding.dtype_of(p)) : 0;
    for (const Parameter::Dimension& each : p.dimensions) bytes *= static_cast<double>(binding.size_of(each));
    total += bytes;
  }
  return total;
}

std::vector<std::int64_t> ordered_values(Fill::Kind kind, std::int64_t low, std::int64_t high,
                                         std::int64_t count, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto draw = [&](std::int64_t least, std::int64_t most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  std::vector<std::int64_t> values(count);
  if (kind == Fill::Kind::offsets) {
    std::ranges::generate(values, [&] { return draw(low, high); });
    std::ranges::sort(values);
    values.back() = high;
    values.front() = low;
    return values;
  }
  // The start of a Fisher-Yates shuffle, which keeps only the places that it has moved.
  std::unordered_map<std::int64_t, std::int64_t> moved;
  const auto at = [&](std::int64_t place) { return moved.contains(place) ? moved[place] : place; };
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t other = draw(low + i, high - 1);
    values[i] = at(other);
    moved[other] = at(low + i);
  }
  return values;
}

std::unique_ptr<TestInputs> test_inputs_of(const Binding& binding, const Config& defaults,
                                           const TestSetup& setup) {
  return within("kernel " + binding.definition->spec.name,
                [&] { return std::make_unique<CustomInputs>(binding, defaults, setup); });
}

}  // namespace hotforge::custom
