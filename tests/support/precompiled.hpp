#pragma once

/// \file
/// What most suites include. With NCCLPP_PRECOMPILE it is compiled once for all of them.

#include <fmt/format.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <fstream>
#include <future>
#include <ncclpp/detail/bootstrap/rendezvous.hpp>
#include <ncclpp/detail/runtime/owned_comm.hpp>
#include <ncclpp/ncclpp.hpp>
#include <random>
#include <support/library.hpp>
#include <support/support.hpp>
