#pragma once

/// \file
/// Device limits, speed-of-light times and node checks, in `ncclpp::health`. Needs fmt; the first
/// two do without it, through health/device.hpp and health/speed_of_light.hpp.

#include <ncclpp/health/check.hpp>
#include <ncclpp/health/device.hpp>
#include <ncclpp/health/diagnose.hpp>
#include <ncclpp/health/json.hpp>
#include <ncclpp/health/limits.hpp>
#include <ncclpp/health/report.hpp>
#include <ncclpp/health/speed_of_light.hpp>
#include <ncclpp/health/text.hpp>
