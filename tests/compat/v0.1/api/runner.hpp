#pragma once

namespace runner {

bool add(const char* name, void (*body)());
// Thread-safe. A failure is printed, and the case goes on.
void check(bool passed, const char* expression, const char* file, int line);
// Ends this process, with a status that says whether every check in it passed.
[[noreturn]] void finish();

}  // namespace runner

// Each case runs in a process of its own, in which CUDA has not yet been used.
#define CASE(name)                                                               \
  static void name();                                                            \
  [[maybe_unused]] static const bool name##_added = runner::add(#name, &(name)); \
  static void name()

#define CHECK(...) runner::check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
