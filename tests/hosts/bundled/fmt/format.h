// Stands for a program's own copy of fmt, which agrees with no real release.
#pragma once

#define FMT_VERSION 40100

namespace fmt {
inline constexpr int formatter = 0;
inline constexpr int string_view = 0;
struct format {};
}  // namespace fmt
