// Command scale opens the native library at run time, as a front with several back ends would.
package main

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>

static const char *edition(void *function) { return ((const char *(*)(void))function)(); }
static int scale_and_sum(void *function, float factor, float *sum) { return ((int (*)(float, float *))function)(factor, sum); }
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

// CUDA's errors for a missing driver and a missing device, and the status by which a smoke test says "not run".
const noDriver, noDevice, skipped = 35, 100, 77

func lookUp(name string) unsafe.Pointer {
	self, err := os.Executable()
	if err != nil {
		log.Fatal(err)
	}
	library := C.dlopen(C.CString(filepath.Join(self, "../../lib/scale/libscale.so.1")), C.RTLD_NOW)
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
	fmt.Printf("scale %s, library %s\n", version, C.GoString(C.edition(lookUp("scale_edition"))))
	if len(os.Args) < 2 {
		return
	}
	factor, err := strconv.ParseFloat(os.Args[1], 32)
	if err != nil {
		log.Fatal(err)
	}
	var sum C.float
	switch status := C.scale_and_sum(lookUp("scale_and_sum"), C.float(factor), &sum); status {
	case 0:
		fmt.Println("sum", sum)
	case noDriver, noDevice:
		fmt.Println("there is no GPU")
		os.Exit(skipped)
	default:
		log.Fatalf("error %d", status)
	}
}
