#pragma once

/// \file
/// Jobs from MPI communicators. Opt-in: the program includes this header and links MPI itself.

#include <ncclpp/job.hpp>

#include <mpi.h>

#include <array>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Matters only under MPI_ERRORS_RETURN: by default MPI ends the program first.
inline void check_mpi(int code, const char* call, const error_context& context) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING + 1> reason{};
  int length = 0;
  MPI_Error_string(code, reason.data(), &length);
  refuse<rendezvous_error>(context, call, " failed: ", reason.data());
}

inline void check_mpi_communicator(MPI_Comm ranks, const error_context& context) {
  int started = 0;
  int finished = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finished);
  if (started == 0 || finished != 0) {
    refuse(context, "it must be called between MPI_Init and MPI_Finalize");
  }
  if (ranks == MPI_COMM_NULL) refuse(context, "the communicator is MPI_COMM_NULL");
  int inter = 0;
  check_mpi(MPI_Comm_test_inter(ranks, &inter), "MPI_Comm_test_inter", context);
  if (inter != 0) refuse(context, "an intercommunicator cannot be a job");
}

}  // namespace detail

/// The job of the processes of `ranks`, on any number of hosts and with nothing to configure. All
/// of them call this, and it blocks as an MPI collective does. `connect` then makes no MPI call.
///
/// The local rank counts within `ranks`, so where two such jobs share a host, give `connect` the
/// GPU. Throws usage_error for a bad argument, and rendezvous_error if MPI fails.
[[nodiscard]] inline job job_from_mpi(MPI_Comm ranks, call_site where = call_site::current()) {
  const error_context context{"job_from_mpi", where};
  const auto check = [&](int code, const char* call) { detail::check_mpi(code, call, context); };
  detail::check_mpi_communicator(ranks, context);

  placement place;
  check(MPI_Comm_rank(ranks, &place.rank), "MPI_Comm_rank");
  check(MPI_Comm_size(ranks, &place.size), "MPI_Comm_size");
  {
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(ranks, MPI_COMM_TYPE_SHARED, place.rank, MPI_INFO_NULL, &host),
          "MPI_Comm_split_type");
    const detail::at_scope_exit release{[&] { MPI_Comm_free(&host); }};
    check(MPI_Comm_rank(host, &place.local_rank), "MPI_Comm_rank");
    check(MPI_Comm_size(host, &place.local_size), "MPI_Comm_size");
  }
  const auto broadcast = [&](void* data, std::size_t size) {
    check(MPI_Bcast(data, static_cast<int>(size), MPI_BYTE, 0, ranks), "MPI_Bcast");
  };
  return job::from_broadcast(place, broadcast, where);
}

NCCLPP_END_NAMESPACE
