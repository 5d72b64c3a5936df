package main

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"os"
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

// fakeRunner never returns. It fails to load a model named "unloadable".
func fakeRunner() {
	if strings.Contains(flagValue("--model"), "unloadable") {
		fmt.Fprintln(os.Stderr, "loading\nerror: too large\nhint: use less")
		os.Exit(1)
	}
	err := http.ListenAndServe("127.0.0.1:"+flagValue("--port"), http.HandlerFunc(echoRequest))
	panic(err)
}

func flagValue(name string) string {
	return os.Args[slices.Index(os.Args, name)+1]
}

// echoRequest answers with the request, to which it adds its process id and command line. The
// prompts "hang" and "crash" make it do that in the middle of the answer.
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
