package main

import (
	"os"
	"regexp"
	"strings"
	"sync"
)

const logTailBytes = 4096

// offloaded is the line by which llama-server says that a model is on a GPU.
var offloaded = regexp.MustCompile(`offloaded [1-9]\d*/\d+ layers to GPU`)

// A runnerLog copies a runner's output to the front's, and keeps the end of it.
type runnerLog struct {
	mutex sync.Mutex
	tail  []byte
	onGPU bool
}

func (l *runnerLog) Write(p []byte) (int, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()

	l.tail = append(l.tail, p...)
	l.onGPU = l.onGPU || offloaded.Match(l.tail)
	if excess := len(l.tail) - logTailBytes; excess > 0 {
		l.tail = l.tail[excess:]
	}
	_, _ = os.Stderr.Write(p) // A closed log must not stop the runner.
	return len(p), nil
}

func (l *runnerLog) usesGPU() bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.onGPU
}

// lastError is the runtime's error with the hint under it, or failing that its last line.
func (l *runnerLog) lastError() string {
	l.mutex.Lock()
	defer l.mutex.Unlock()

	const errorPrefix = "\nerror: "
	// The added newline lets the first line be found like any other.
	text := "\n" + strings.TrimSpace(string(l.tail))
	if at := strings.LastIndex(text, errorPrefix); at >= 0 {
		errorAndHint := text[at+len(errorPrefix):]
		return strings.ReplaceAll(errorAndHint, "\n", "; ")
	}
	lastLine := text[strings.LastIndexByte(text, '\n')+1:]
	return lastLine
}
