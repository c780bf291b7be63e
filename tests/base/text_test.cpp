#include "base/text.h"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "base/log.h"
#include "hotforge/functor.h"
#include "tests/support/host.h"

namespace hotforge {
namespace {

using detail::printable;
using ::testing::HasSubstr;
using testing::refusal;

std::string joined(const std::vector<std::string>& pieces) {
  std::string text;
  for (const std::string& piece : *rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(pieces)))
    text += piece;
  return text;
}

// Joined from bytes, so that this file holds no such character.
const std::string kOverride{'\xE2', '\x80', '\xAE'};

TEST(Printable, EscapesControlsHiddenCharactersAndBadUtf8) {
  EXPECT_EQ(printable("a\x1B[2J\r\x7F"), R"(a\u001b[2J\u000d\u007f)");
  EXPECT_EQ(printable(kOverride + "\xC2\x9B\xF3\xA0\x81\x81"), R"(\u202e\u009b\udb40\udc41)");
  EXPECT_EQ(printable("\x9B\xC0\x9B\xED\xA0\x80\xF4\x90\x80\x80\xE2\x80"),
            R"(\x9b\xc0\x9b\xed\xa0\x80\xf4\x90\x80\x80\xe2\x80)");
  EXPECT_EQ(printable("größe\t模型 🙂\\\n"), "größe\t模型 🙂\\\n");
}

RC_GTEST_PROP(Printable, MakesAnyBytesSafeUtf8AndIsIdempotent, ()) {
  const std::string text =
      printable(*rc::gen::arbitrary<std::string>() +
                joined({"\xE2", "\x80", "\xAE", "\xC2", "\x9B", "\xF0", "\xED", "\xA0", "\x1B", "a"}));
  RC_ASSERT(!std::regex_search(text, std::regex(R"([\x00-\x08\x0B-\x1F\x7F]|\xC2\x9B|\xE2\x80\xAE)")));
  // This throws on bad UTF-8.
  RC_ASSERT(nlohmann::json::parse(nlohmann::json(text).dump()) == text);
  RC_ASSERT(printable(text) == text);
}

RC_GTEST_PROP(Printable, KeepsTheMeaningOfJson, ()) {
  const nlohmann::json value = joined({kOverride, "\x7F", "\xF3\xA0\x81\x81", "\\", "\"", "\x1B", "é", "u"});
  RC_ASSERT(nlohmann::json::parse(printable(value.dump())) == value);
}

TEST(Printable, CoversErrorsAndTheLog) {
  EXPECT_THAT(refusal([] { Functor("a\x1B" + kOverride, ""); }), HasSubstr(R"("a\u001b\u202e")"));
  EXPECT_STREQ(Error(ErrorKind::cache, std::string("a\0b", 3)).what(), R"(a\u0000b)");
  ::testing::internal::CaptureStderr();
  log::write(log::Level::warn, "\x1B[2J");
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "hotforge: warning: \\u001b[2J\n");
}

}  // namespace
}  // namespace hotforge
