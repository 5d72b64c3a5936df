// When preloaded, this has a program read `sys/class/kfd` in its working folder, in place of the
// kernel's `/sys/class/kfd`.

#include <dlfcn.h>
#include <string.h>

static const char *redirect(const char *path) {
    const char kfd[] = "/sys/class/kfd/";
    bool is_in_kfd = strncmp(path, kfd, strlen(kfd)) == 0;
    return is_in_kfd ? path + 1 : path;
}

extern "C" void *opendir(const char *path) {
    auto real = (decltype(&opendir))dlsym(RTLD_NEXT, "opendir");
    return real(redirect(path));
}

extern "C" int open64(const char *path, int flags, int mode) {
    auto real = (decltype(&open64))dlsym(RTLD_NEXT, "open64");
    return real(redirect(path), flags, mode);
}
