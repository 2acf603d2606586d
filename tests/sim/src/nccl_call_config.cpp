#include "nccl_call_config.hpp"

#include <algorithm>
#include <cctype>
#include <sstream>

#include "call.hpp"

namespace ncclpp::sim::detail {
namespace {

/// Whether the list names an algorithm that NCCL has for the call. Only the first word of each name
/// is looked at, and a list of exclusions always leaves one.
bool selects_any(std::string list, operation what) {
  std::transform(list.begin(), list.end(), list.begin(),
                 [](unsigned char letter) { return static_cast<char>(std::toupper(letter)); });
  const bool excludes = list.front() == '^';
  const bool reduces_all = what == operation::all_reduce;
  const bool has_shares = what == operation::all_gather || what == operation::reduce_scatter;
  const std::map<std::string, bool> families{{"RING", true},
                                             {"TREE", reduces_all},
                                             {"NVLSTREE", reduces_all},
                                             {"PAT", has_shares},
                                             {"NVLS", reduces_all || has_shares},
                                             {"COLLNET", reduces_all || has_shares},
                                             {"SYMK", reduces_all || has_shares}};
  bool any = excludes;
  std::istringstream names{list.substr(excludes ? 1 : 0)};
  for (std::string name; std::getline(names, name, ',');) {
    const auto family = families.find(name.substr(0, name.find('_')));
    if (family == families.end()) return false;
    any = any || family->second;
  }
  return any;
}

}  // namespace

void check_call_config(const call_config& config, std::optional<operation> what) {
  if (config.magic != 0xcafebeef) refuse(ncclInvalidArgument, "ncclCollConfig_t magic mismatch");
  if (config.forceAlgSelection != 0 && config.forceAlgSelection != 1) {
    refuse(ncclInvalidArgument, "config->forceAlgSelection is invalid");
  }
  if (config.CTAPolicy != NCCL_CONFIG_UNDEF_INT && (config.CTAPolicy < 0 || config.CTAPolicy > 3)) {
    refuse(ncclInvalidArgument, "config->CTAPolicy is invalid");
  }
  const std::string list = config.algSelection != nullptr ? config.algSelection : "";
  if (what && !list.empty() && config.forceAlgSelection == 1 && !selects_any(list, *what)) {
    refuse(ncclInvalidArgument, "config->algSelection \"" + list + "\" cannot be honored");
  }
}

}  // namespace ncclpp::sim::detail
