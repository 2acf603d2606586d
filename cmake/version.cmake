# Sets ncclpp_header_version from detail/base/config.hpp, the one place that states the version.
file(READ "${CMAKE_CURRENT_LIST_DIR}/../include/ncclpp/detail/base/config.hpp" ncclpp_config_text)
string(REGEX MATCH "VERSION_MAJOR ([0-9]+).*VERSION_MINOR ([0-9]+).*VERSION_PATCH ([0-9]+)"
  ncclpp_config_text "${ncclpp_config_text}")
set(ncclpp_header_version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3}")
