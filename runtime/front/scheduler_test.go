package main

import (
	"strings"
	"syscall"
	"testing"
)

// alive says whether the runner that sent this echo is still running.
func alive(echo object) bool {
	pid := int(echo["pid"].(float64))
	return syscall.Kill(pid, 0) == nil // Signal 0 only checks that the process exists.
}

func TestKeepAlive(t *testing.T) {
	f := newFixture(t)
	first := f.forwarded(`"model": "a"`)
	f.expect("/api/ps", "", 200, `"name":"a:latest"`, `"context_length":1000`)
	again := f.forwarded(`"model": "A:latest", "keep_alive": "20ms"`)
	if again["pid"] != first["pid"] {
		t.Error("a loaded model was loaded again")
	}
	f.eventually(func() bool { return !alive(first) })
	f.expect("/api/ps", "", 200, `"models":[]`)

	once := f.forwarded(`"model": "a", "keep_alive": 0`)
	f.eventually(func() bool { return !alive(once) })

	f.expect("/api/chat", `{"model": "a", "keep_alive": -1}`, 200, `"done_reason":"load"`)
	f.expect("/api/generate", `{"model": "b", "keep_alive": 0}`, 200, `"done_reason":"unload"`)
	f.expect("/api/ps", "", 200, `"name":"a:latest"`)
	f.expect("/api/generate", `{"model": "a", "keep_alive": "0s"}`, 200, `"done_reason":"unload"`)
	f.expect("/api/ps", "", 200, `"models":[]`)
}

func TestOtherLoadOptionsNeedAnotherRunner(t *testing.T) {
	f := newFixture(t)
	first := f.forwarded(`"model": "a"`)
	second := f.forwarded(`"model": "a", "options": {"num_ctx": 64, "num_gpu": 0, "num_thread": 3}`)
	if alive(first) {
		t.Error("the first runner is alive")
	}
	args := second["args"].(string)
	if !strings.Contains(args, "-c 64 ") || !strings.Contains(args, "-ngl 0 -t 3") {
		t.Errorf("the second runner has %s", args)
	}
}

func TestRequestsWaitInOrderUpToTheBound(t *testing.T) {
	f := newFixture(t)
	s := f.front.scheduler
	first := f.forwarded(`"model": "a"`)
	f.eventually(func() bool { return len(s.admitted) == 0 })
	running := f.open("/api/generate", `{"model": "a", "prompt": "hang", "raw": true}`)

	otherModel := make(chan object, 1)
	go func() { otherModel <- f.forwarded(`"model": "b"`) }()
	f.eventually(func() bool { return len(s.turnstile) == 1 })

	sameModel := make(chan object, 1)
	go func() { sameModel <- f.forwarded(`"model": "a"`) }()
	f.eventually(func() bool { return len(s.admitted) == 3 })

	f.expect("/api/generate", `{"model": "a", "prompt": "p"}`, 503, "OLLAMA_MAX_QUEUE")
	if !alive(first) {
		t.Error("a runner was stopped in the middle of an answer")
	}

	running.Body.Close()
	<-otherModel
	last := <-sameModel
	if last["pid"] == first["pid"] {
		t.Error("a later request for the loaded model overtook one for another")
	}
}

func TestARunnerThatDiesIsExplainedAndReplaced(t *testing.T) {
	f := newFixture(t)
	f.write("unloadable.gguf", ggufHeader())
	f.expect("/api/generate", `{"model": "unloadable"}`, 500,
		"did not load: too large; hint: use less")
	f.expect("/api/generate", `{"model": "a", "prompt": "crash", "raw": true}`, 200,
		`{"error":"the runtime stopped: the device is gone`)
	working := f.forwarded(`"model": "a"`)

	f.write("page.gguf", []byte("<html>"))
	f.expect("/api/generate", `{"model": "page"}`, 500, "is not a GGUF file")
	if !alive(working) {
		t.Error("a file that is no model pushed out one that is")
	}
}
