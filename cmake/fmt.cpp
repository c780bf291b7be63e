// fmt's compiled part, so that nothing needs libfmt.so at run time. Debian has no static library, and in
// header-only mode every file would compile all of this again.
#include <fmt/format-inl.h>

// Its headers declare these `extern`.
namespace fmt::detail {
template thousands_sep_result<char> thousands_sep_impl<char>(locale_ref);
template char decimal_point_impl<char>(locale_ref);
#if FMT_VERSION / 10000 == 10
template void vformat_to<char>(buffer<char>&, string_view, vformat_args<char>::type, locale_ref);
#endif
}  // namespace fmt::detail
