#include "library.hpp"

#include <ncclpp/detail/runtime/owned_comm.hpp>

#include <ncclpp/ncclpp.hpp>
#include <typeinfo>

namespace {

namespace nc = ncclpp;

template <class... Types>
std::map<std::string, std::size_t> sizes_of() {
  return {{typeid(Types).name(), sizeof(Types)}...};
}

std::map<std::string, std::size_t> layouts() {
  return sizes_of<nc::communicator, nc::communicator_ref, nc::team, nc::options, nc::stream,
                  nc::stream_ref, nc::event, nc::graph, nc::device_buffer<int>,
                  nc::device_span<int>, nc::any_span, nc::pinned_buffer<int>, nc::peer_access,
                  nc::reduction, nc::registration, nc::call_record, nc::transport_error, nc::job,
                  nc::detail::comm_state, nc::detail::owned_comm, nc::detail::open_group,
                  nc::detail::pending_call>();
}

nc::team make_team() {
  nc::options settings;
  settings.timeout = std::chrono::seconds{30};
  settings.on_failure = [](const nc::error&) {};
  return nc::team{{0, 1}, settings};
}

void group(const std::function<void()>& body) { nc::group(body); }

void sum(const nc::communicator& comm, nc::device_span<int> data) {
  comm.all_reduce(data, nc::sum);
}

int read_first(nc::device_span<int> data, nc::stream_ref stream) { return data.to_host(stream)[0]; }

std::string catch_from(const std::function<void()>& body) {
  try {
    body();
  } catch (const nc::device_mismatch_error&) {
    return "device_mismatch_error";
  } catch (const nc::usage_error&) {
    return "usage_error";
  } catch (const nc::aborted_error&) {
    return "aborted_error";
  }
  return "nothing";
}

}  // namespace

const library& NCCLPP_TEST_LIBRARY() {
  static const library functions{layouts, make_team, group, sum, read_first, catch_from};
  return functions;
}
