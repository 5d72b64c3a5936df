package main

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// TestMain lets this test binary stand in for llama-server. The server crate's tests run the front
// over the real one.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "--model") {
		fakeRunner()
	}
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

// fakeRunner never returns. It fails to load a model named "unloadable", and one named "large"
// while a file named "full" lies beside it.
func fakeRunner() {
	model := flagValue("--model")
	if strings.Contains(model, "unloadable") {
		fmt.Fprintln(os.Stderr, "loading\nerror: too large\nhint: use less")
		os.Exit(1)
	}
	if slices.Contains(os.Args, "--check") {
		os.Exit(0)
	}
	// The first start fails as if other models held the memory, and the next does not.
	if strings.Contains(model, "large") && os.Remove(filepath.Join(filepath.Dir(model), "full")) == nil {
		os.Exit(1)
	}
	fmt.Fprint(os.Stderr, "a: CUDA0 model buffer size = 2.00 MiB\na: CPU KV buffer ")
	fmt.Fprint(os.Stderr, "size =   1.00 MiB\n")
	err := http.ListenAndServe("127.0.0.1:"+flagValue("--port"), http.HandlerFunc(echoRequest))
	panic(err)
}

func flagValue(name string) string {
	return os.Args[slices.Index(os.Args, name)+1]
}

// echoRequest answers with the request, to which it adds its process id and command line. The
// prompts "hang" and "crash" make it do that in the middle of the answer, and "flood" makes
// the answer larger than a socket holds.
func echoRequest(w http.ResponseWriter, r *http.Request) {
	request := object{}
	_ = json.NewDecoder(r.Body).Decode(&request) // A health check has no body.
	request["pid"] = os.Getpid()
	request["args"] = strings.Join(os.Args, " ")
	echo, _ := json.Marshal(request)
	if r.URL.Path != "/completion" {
		w.Write(echo)
		return
	}

	sendEvent(w, object{"content": string(echo)})
	switch request["prompt"] {
	case "hang":
		<-r.Context().Done()
	case "flood":
		for range 32 {
			sendEvent(w, object{"content": strings.Repeat("a", 1<<20)})
		}
	case "crash":
		fmt.Fprintln(os.Stderr, "error: the device is gone")
		os.Exit(1)
	}
	sendEvent(w, object{"stop": true, "stop_type": "eos"})
}

func sendEvent(w http.ResponseWriter, event object) {
	data, _ := json.Marshal(event)
	fmt.Fprintf(w, "data: %s\n\n", data)
	w.(http.Flusher).Flush()
}
