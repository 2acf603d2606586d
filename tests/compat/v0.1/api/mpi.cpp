// ncclpp/mpi.hpp, as a job of two ranks under mpiexec. It must need no other header of ncclpp's.

#include <ncclpp/mpi.hpp>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const ncclpp::job self = ncclpp::job_from_mpi(MPI_COMM_SELF, {"elsewhere.cpp", 7});
  const ncclpp::job world = ncclpp::job_from_mpi(MPI_COMM_WORLD);
  const int ranks = ncclpp::connect(world).all_reduce_value(1, ncclpp::sum);
  MPI_Finalize();
  return self.size() == 1 && world.size() == 2 && ranks == 2 ? 0 : 1;
}
