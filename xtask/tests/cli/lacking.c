// lacking FEATURES COMMAND...
//
// Runs a command as on a kernel that lacks the features named in the first argument, which may
// hold "landlock" and "namespaces".

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

// Older headers do not name it.
enum { LANDLOCK_CREATE_RULESET = 444 };

static void refuse(unsigned call, unsigned error) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) {
    perror("seccomp");
    exit(125);
  }
}

int main(int count, char **arguments) {
  if (count < 3) return 125;
  if (strstr(arguments[1], "landlock")) refuse(LANDLOCK_CREATE_RULESET, ENOSYS);
  if (strstr(arguments[1], "namespaces")) refuse(SYS_unshare, EPERM);
  execvp(arguments[2], arguments + 2);
  perror(arguments[2]);
  return 127;
}
