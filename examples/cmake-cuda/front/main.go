// Command scale opens the native library at run time, as a front with several back ends would.
package main

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>

// Go cannot call a C function through a pointer, so these do it.

static const char *edition(void *address) {
	const char *(*function)(void) = address;
	return function();
}

static int scale_and_sum(void *address, float factor, float *sum) {
	int (*function)(float, float *) = address;
	return function(factor, sum);
}

static int capability(void *address) {
	int (*function)(void) = address;
	return function();
}
*/
import "C"

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"unsafe"
)

var version = "unstamped"

// The results of CUDA calls.
const (
	cudaSuccess  = 0
	cudaNoDriver = 35
	cudaNoDevice = 100
)

// exitSkipped is the status by which a smoke test says "not run".
const exitSkipped = 77

// lookUp returns the address of a function in the library.
func lookUp(name string) unsafe.Pointer {
	self, err := os.Executable()
	if err != nil {
		log.Fatal(err)
	}
	path := filepath.Join(filepath.Dir(self), "../lib/scale/libscale.so.1")
	library := C.dlopen(C.CString(path), C.RTLD_NOW)
	if library == nil {
		log.Fatal(C.GoString(C.dlerror()))
	}
	function := C.dlsym(library, C.CString(name))
	if function == nil {
		log.Fatalf("the library has no %s", name)
	}
	return function
}

func main() {
	edition := C.GoString(C.edition(lookUp("scale_edition")))
	fmt.Printf("scale %s, library %s\n", version, edition)
	if len(os.Args) < 2 {
		return
	}
	factor, err := strconv.ParseFloat(os.Args[1], 32)
	if err != nil {
		log.Fatal(err)
	}

	var sum C.float
	status := C.scale_and_sum(lookUp("scale_and_sum"), C.float(factor), &sum)
	switch status {
	case cudaSuccess:
		fmt.Println("sum", sum)
		fmt.Printf("ran on sm_%d\n", C.capability(lookUp("scale_capability")))
	case cudaNoDriver, cudaNoDevice:
		fmt.Println("there is no GPU")
		os.Exit(exitSkipped)
	default:
		log.Fatalf("error %d", status)
	}
}
