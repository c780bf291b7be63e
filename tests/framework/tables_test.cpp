// What follows from tables of fields and settings.
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <nlohmann/json.hpp>

#include "framework/field.h"
#include "framework/setting.h"
#include "tests/support/host.h"

namespace hotforge {
namespace {

using ::testing::HasSubstr;
using testing::refusal;

enum class Order { rows, columns };

struct Record {
  DType dtype = DType::bf16;
  std::optional<DType> bias;
  int depth = 1;
  int value_depth = 1;
  bool unaligned = false;
  Order order = Order::rows;
  int unlisted = 0;

  friend bool operator==(const Record&, const Record&) = default;
};

const Field kFields[] = {
    {"dtype", &Record::dtype, "bf16 fp32", DType::bf16, always("{}")},
    {"bias", &Record::bias, "bf16 fp32", std::nullopt, " bias={}"},
    {"depth", &Record::depth, {1, 3}, kRequired, always(" depth={}")},
    {"v_depth", &Record::value_depth, {1, 3}, like("depth"), " v_depth={}"},
    {"unaligned", &Record::unaligned, {}, false, " unaligned", {}, Serves::lower},
    {"order", &Record::order, "rows columns", Order::rows, " order={}"},
};

Record any_record() {
  const auto dtype = rc::gen::element(DType::bf16, DType::f32);
  const auto depth = rc::gen::element(1, 2, 3);
  const auto coin = rc::gen::element(false, true);
  return {*dtype, *coin ? std::optional(*dtype) : std::nullopt,  *depth, *depth,
          *coin,  *rc::gen::element(Order::rows, Order::columns)};
}

RC_GTEST_PROP(Fields, AWrittenCaseReadsBack, ()) {
  const Record written = any_record();
  Json keys;
  write_fields(kFields, &written, keys);
  CaseReader reader(keys);
  Record read = any_record();
  read_fields(kFields, reader, &read);
  reader.finish();
  RC_ASSERT(read == written);
}

RC_GTEST_PROP(Fields, TextsDifferWhereValuesDo, ()) {
  std::map<std::string, Record> seen;
  for (int i = 0; i < 50; ++i) {
    const Record record = any_record();
    RC_ASSERT(seen.emplace(text_of(kFields, &record), record).first->second == record);
  }
}

TEST(Fields, AKernelServesOnlyWhatItsTableAllows) {
  const auto takes = [](const Record& compiled, const Record& called) {
    return serves(kFields, &compiled, &called);
  };
  EXPECT_TRUE(takes({.unaligned = true}, {}));
  EXPECT_FALSE(takes({}, {.unaligned = true}));
  EXPECT_FALSE(takes({.depth = 2, .unaligned = true}, {}));
  EXPECT_FALSE(takes({}, {.unlisted = 1}));
}

const Setting kSettings[] = {
    {"depth", &Record::depth, {8, 24, 8}, "8"},
    {"v_depth", &Record::value_depth, "1 4", "4", kHostOnly},
    {"order", &Record::order, "rows columns", "rows"},
};

TEST(Settings, AreCheckedReadAndWritten) {
  const auto with = [](const char* pins) { return overlaid(defaults_of(kSettings), Config(pins)); };
  EXPECT_EQ(check_values(kSettings, with("depth=12")), "depth is 12; use 8 to 24 in steps of 8");
  EXPECT_EQ(check_values(kSettings, with("order=up")), "order is up; use rows or columns");
  const Config config = with("depth=016 order=columns");
  ASSERT_EQ(check_values(kSettings, config), "");
  EXPECT_EQ(read_settings<Record>(kSettings, config),
            (Record{.depth = 16, .value_depth = 4, .order = Order::columns}));
  EXPECT_EQ(initializer_of(kSettings, config), "{.depth = 16, .order = Order::columns}");
  EXPECT_THAT(refusal([&] { read_settings<Values>(kSettings, config); }), HasSubstr("wrong struct"));
}

}  // namespace
}  // namespace hotforge
