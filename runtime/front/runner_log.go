package main

import (
	"bytes"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
)

const logTailBytes = 4096

// bufferLine is how llama-server reports the memory that it has taken on a device.
var bufferLine = regexp.MustCompile(`(\S+) +(?:model|KV|compute) buffer size = +([\d.]+) MiB`)

// memoryUse is in bytes.
type memoryUse struct{ total, onGPU int64 }

// A runnerLog copies a runner's output to the front's, and keeps the end of it.
type runnerLog struct {
	mutex sync.Mutex
	tail  []byte
	// unfinished is how many bytes at the end of tail are not yet a whole line.
	unfinished int
	memory     memoryUse
}

func (l *runnerLog) Write(p []byte) (int, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()

	unreadFrom := max(len(l.tail)-l.unfinished, 0)
	l.tail = append(l.tail, p...)
	unread := l.tail[unreadFrom:]
	wholeLines := unread[:bytes.LastIndexByte(unread, '\n')+1]
	l.unfinished = len(unread) - len(wholeLines)
	l.countBuffers(string(wholeLines))

	if excess := len(l.tail) - logTailBytes; excess > 0 {
		l.tail = l.tail[excess:]
	}
	_, _ = os.Stderr.Write(p) // A closed log must not stop the runner.
	return len(p), nil
}

func (l *runnerLog) countBuffers(lines string) {
	for _, match := range bufferLine.FindAllStringSubmatch(lines, -1) {
		device := match[1]
		mebibytes, _ := strconv.ParseFloat(match[2], 64)
		size := int64(mebibytes * (1 << 20))
		l.memory.total += size
		if !strings.HasPrefix(device, "CPU") && !strings.HasSuffix(device, "_Host") {
			l.memory.onGPU += size
		}
	}
}

func (l *runnerLog) memoryUse() memoryUse {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.memory
}

func (l *runnerLog) lastError() string {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return lastError(l.tail)
}

// lastError is the runtime's error with the hint under it, or failing that its last line.
func lastError(output []byte) string {
	const errorPrefix = "\nerror: "
	// The added newline lets the first line be found like any other.
	text := "\n" + strings.TrimSpace(string(output))
	if at := strings.LastIndex(text, errorPrefix); at >= 0 {
		errorAndHint := text[at+len(errorPrefix):]
		return strings.ReplaceAll(errorAndHint, "\n", "; ")
	}
	lastLine := text[strings.LastIndexByte(text, '\n')+1:]
	return lastLine
}
