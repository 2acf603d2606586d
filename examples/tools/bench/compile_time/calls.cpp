// A file that makes calls on a communicator from elsewhere. compile_time.py chooses the header.

#ifdef NCCLPP_HEADER
#include NCCLPP_HEADER
#else
#include <ncclpp/communicator.hpp>
#endif

namespace nc = ncclpp;

void step(nc::communicator& comm, nc::device_buffer<float>& x, nc::device_buffer<float>& y) {
  comm.broadcast(x, 0);
  comm.all_reduce(x, nc::sum);
  comm.all_gather(x.part(comm.rank(), comm.size()), y);
  nc::group([&] {
    comm.send(x, (comm.rank() + 1) % comm.size());
    comm.recv(y, (comm.rank() + comm.size() - 1) % comm.size());
  });
  comm.wait();
}
