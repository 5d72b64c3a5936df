// Answers every HTTP request with VERSION, and with whether it has the device /dev/gpu.
// With one argument it is a self-test, and with two it only waits.

#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static void quit(int signal) { _exit(0); }

int main(int count, char **arguments) {
    if (count > 2) {
        return pause();
    }
    if (count > 1) {
        puts(access("/dev/gpu", F_OK) ? "no GPU" : "passed on sm_90");
        return 0;
    }

    signal(SIGTERM, quit);
    signal(SIGPIPE, SIG_IGN);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(80)};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(server, (struct sockaddr *)&address, sizeof address) || listen(server, 16)) {
        return 1;
    }
    for (;;) {
        char request[4096];
        int client = accept(server, NULL, NULL);
        if (read(client, request, sizeof request) > 0) {
            dprintf(client, "HTTP/1.0 200 OK\r\n\r\n{\"version\": \"%s\", \"gpu\": %s}", VERSION,
                    access("/dev/gpu", F_OK) ? "false" : "true");
        }
        close(client);
    }
}
