#pragma once

/// \file
/// What every suite uses: Catch2's macros, facts about this run, and child processes.

#include <catch2/catch_test_macros.hpp>
#include <support/environment.hpp>
#include <support/process.hpp>
#include <support/ranks.hpp>
