// Preloaded, this makes a program's IPv4 connections come from $SOURCE_ADDRESS. Ceph's clients have
// no setting for that, and a test cuts a gateway off by taking its address away.

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int connect(int socket, const struct sockaddr *peer, socklen_t length) {
  struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr = {inet_addr(getenv("SOURCE_ADDRESS"))}};
  // A socket that is connected again, to learn how the first call has ended, is bound already.
  if (peer->sa_family == AF_INET && bind(socket, (struct sockaddr *)&own, sizeof own) != 0 &&
      errno != EINVAL) {
    return -1;
  }
  return (int)syscall(SYS_connect, socket, peer, length);
}
