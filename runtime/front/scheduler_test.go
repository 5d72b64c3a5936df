package main

import (
	"strings"
	"syscall"
	"testing"
)

func alive(echo object) bool { return syscall.Kill(int(echo["pid"].(float64)), 0) == nil }

func TestKeepAlive(t *testing.T) {
	f := newFixture(t)
	first := f.forwarded(`"model": "a"`)
	f.expect("/api/ps", "", 200, `"name":"a:latest"`, `"context_length":1000`)
	if again := f.forwarded(`"model": "A:latest", "keep_alive": "20ms"`); again["pid"] != first["pid"] {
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
	if args := second["args"].(string); alive(first) || !strings.Contains(args, "-c 64 ") || !strings.Contains(args, "-ngl 0 -t 3") {
		t.Errorf("the first runner is alive: %v; the second has %s", alive(first), args)
	}
}

func TestRequestsWaitInOrderUpToTheBound(t *testing.T) {
	f := newFixture(t)
	first := f.forwarded(`"model": "a"`)
	f.eventually(func() bool { return len(f.front.scheduler.admitted) == 0 })
	running := f.open("/api/generate", `{"model": "a", "prompt": "hang", "raw": true}`)
	other, same := make(chan object, 1), make(chan object, 1)
	go func() { other <- f.forwarded(`"model": "b"`) }()
	f.eventually(func() bool { return len(f.front.scheduler.turnstile) == 1 })
	go func() { same <- f.forwarded(`"model": "a"`) }()
	f.eventually(func() bool { return len(f.front.scheduler.admitted) == 3 })
	f.expect("/api/generate", `{"model": "a", "prompt": "p"}`, 503, "OLLAMA_MAX_QUEUE")
	if !alive(first) {
		t.Error("a runner was stopped in the middle of an answer")
	}

	running.Body.Close()
	<-other
	if (<-same)["pid"] == first["pid"] {
		t.Error("a later request for the loaded model overtook one for another")
	}
}

func TestARunnerThatDiesIsExplainedAndReplaced(t *testing.T) {
	f := newFixture(t)
	f.write("unloadable.gguf", ggufHeader())
	f.expect("/api/generate", `{"model": "unloadable"}`, 500, "did not load: too large; hint: use less")
	f.expect("/api/generate", `{"model": "a", "prompt": "crash", "raw": true}`, 200, `{"error":"the runtime stopped: the device is gone`)
	working := f.forwarded(`"model": "a"`)

	f.write("page.gguf", []byte("<html>"))
	f.expect("/api/generate", `{"model": "page"}`, 500, "is not a GGUF file")
	if !alive(working) {
		t.Error("a file that is no model pushed out one that is")
	}
}
