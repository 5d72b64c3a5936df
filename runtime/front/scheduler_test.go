package main

import (
	"bytes"
	"io"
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
	f.eventually(func() bool {
		return f.front.scheduler.status()[0].memory == memoryUse{total: 3 << 20, onGPU: 2 << 20}
	})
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
	f.eventually(func() bool {
		s.mutex.Lock()
		defer s.mutex.Unlock()
		return s.loaded[0].isLeaving
	})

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

func TestAModelThatCannotLoadLeavesTheLoadedOne(t *testing.T) {
	f := newFixture(t)
	working := f.forwarded(`"model": "a"`)
	f.write("unloadable.gguf", ggufHeader())
	f.expect("/api/generate", `{"model": "unloadable"}`, 500, "did not load: too large")
	f.expect("/api/generate", `{"model": "b", "think": true}`, 400)
	if !alive(working) {
		t.Error("it was unloaded")
	}
}

func TestTheLeastRecentlyUsedModelMakesRoom(t *testing.T) {
	f := newFixture(t)
	f.front.scheduler.maxLoaded = 2
	f.write("c.gguf", ggufHeader())
	a := f.forwarded(`"model": "a"`)
	b := f.forwarded(`"model": "b"`)
	f.forwarded(`"model": "a"`)
	c := f.forwarded(`"model": "c"`)
	if !alive(a) || alive(b) {
		t.Errorf("a is alive: %v, b: %v", alive(a), alive(b))
	}

	f.front.scheduler.maxLoaded = 3
	f.write("large.gguf", ggufHeader())
	f.write("full", nil)
	f.forwarded(`"model": "large"`)
	if alive(a) || !alive(c) {
		t.Errorf("with memory short, a is alive: %v, c: %v", alive(a), alive(c))
	}
}

func TestRequestsReachARunnerInParallel(t *testing.T) {
	f := newFixture(t)
	f.front.settings.parallel = 4
	hanging := f.open("/api/generate", `{"model": "a", "prompt": "hang", "raw": true}`)
	defer hanging.Body.Close()

	args := f.forwarded(`"model": "a"`)["args"].(string)
	if !strings.Contains(args, "-c 4000 -np 4") {
		t.Errorf("the runner has %s", args)
	}
}

func TestAClientThatDoesNotReadHoldsNobodyUp(t *testing.T) {
	f := newFixture(t)
	unread := f.open("/api/generate", `{"model": "a", "prompt": "flood", "raw": true}`)
	f.forwarded(`"model": "b"`)

	// It has not been cut off to get there.
	answer, err := io.ReadAll(unread.Body)
	if err != nil || !bytes.Contains(answer, []byte(`"done":true`)) {
		t.Errorf("got %d bytes, %v", len(answer), err)
	}
}

func TestARequestThatNamesNoTimeLeavesAModelPinned(t *testing.T) {
	f := newFixture(t)
	f.front.scheduler.keepAlive = 0
	pinned := f.forwarded(`"model": "a", "keep_alive": -1`)
	f.forwarded(`"model": "a"`)
	// The default batch is no other setting than none.
	if f.forwarded(`"model": "a", "options": {"num_batch": 512}`)["pid"] != pinned["pid"] {
		t.Error("it was loaded again")
	}
}
