#pragma once

#include <ncclpp/health/check.hpp>

#include <string>

#include "../flags.hpp"
#include "dumps/command.hpp"

namespace doctor {

/// What the command line asks for.
struct request {
  ncclpp::health::check_options check;
  std::string nccl_library;
  dumps::request dumps;
  bool json = false;
  bool verbose = false;
  bool help = false;
  bool version = false;
};

/// Throws tools::bad_usage, with a message for the user.
request parse_command_line(int argc, char** argv);

/// The text of --help.
std::string usage();

}  // namespace doctor
