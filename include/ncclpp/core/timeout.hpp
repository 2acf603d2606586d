#pragma once

// A path of release 0.1, kept so that its programs still compile.
#include <ncclpp/detail/base/transition.hpp>
