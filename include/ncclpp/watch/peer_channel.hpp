#pragma once

#include <ncclpp/detail/base/transition.hpp>
