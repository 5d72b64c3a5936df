package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"time"
)

// runnerClient ignores proxy settings. It reuses no connection, since llama-server may close one just as a POST,
// which cannot be retried, is sent on it.
var runnerClient = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

// A runner is one llama-server process.
type runner struct {
	address string
	command *exec.Cmd
	log     runnerLog
	exited  chan struct{}
}

// startRunner returns once the model is loaded. If ctx ends first, the process is stopped.
func startRunner(ctx context.Context, program string, args []string) (*runner, error) {
	probe, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	r := &runner{address: probe.Addr().String(), exited: make(chan struct{})}
	probe.Close()
	host, port, _ := net.SplitHostPort(r.address)
	r.command = exec.Command(program, append(args, "--host", host, "--port", port)...)
	r.command.Stdout, r.command.Stderr, r.command.SysProcAttr = &r.log, &r.log, dieWithParent()
	slog.Info("starting the runtime", "command", r.command)
	if err := r.command.Start(); err != nil {
		return nil, fmt.Errorf("cannot start the runtime: %w", err)
	}
	go func() {
		_ = r.command.Wait() // The outcome is read from ProcessState.
		close(r.exited)
	}()
	for r.call(ctx, "/health", nil, &object{}) != nil {
		select {
		case <-r.exited:
			return nil, fmt.Errorf("the model did not load: %s", r.lastWords())
		case <-ctx.Done():
			r.stop()
			return nil, ctx.Err()
		case <-time.After(10 * time.Millisecond):
		}
	}
	return r, nil
}

// stop kills outright: a runner is only stopped when no client waits for it, and it has nothing to save.
func (r *runner) stop() {
	_ = r.command.Process.Kill() // Fails only if it has exited already.
	<-r.exited
}

func (r *runner) lastWords() string {
	return fmt.Sprintf("%s (%s)", r.log.cause(), r.command.ProcessState)
}

// explain replaces a broken connection with its reason, if the runner has died.
func (r *runner) explain(err error) error {
	if errors.Is(err, context.Canceled) {
		return err
	}
	select {
	case <-r.exited:
		return fmt.Errorf("the runtime stopped: %s", r.lastWords())
	case <-time.After(time.Second):
		return err
	}
}

type runnerError struct {
	Code    int
	Message string
}

func (r *runner) send(ctx context.Context, path string, body object) (io.ReadCloser, error) {
	method, encoded := http.MethodGet, &bytes.Buffer{}
	if body != nil {
		method = http.MethodPost
		encoder := json.NewEncoder(encoded)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(body); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://"+r.address+path, encoded)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := runnerClient.Do(request)
	if err != nil {
		if body == nil {
			return nil, err // A health probe: it is not listening yet.
		}
		return nil, r.explain(err)
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	var refusal struct{ Error runnerError }
	_ = json.NewDecoder(response.Body).Decode(&refusal) // Without a message, the status has to do.
	return nil, failure(response.StatusCode, "%s", cmp.Or(refusal.Error.Message, response.Status))
}

func (r *runner) call(ctx context.Context, path string, body object, reply any) error {
	response, err := r.send(ctx, path, body)
	if err != nil {
		return err
	}
	defer response.Close()
	return json.NewDecoder(response).Decode(reply)
}

type completionEvent struct {
	Content  string
	Stop     bool
	StopType string `json:"stop_type"`
	Error    *runnerError
	Timings  struct {
		Cached      int     `json:"cache_n"`
		Prompt      int     `json:"prompt_n"`
		PromptMS    float64 `json:"prompt_ms"`
		Predicted   int     `json:"predicted_n"`
		PredictedMS float64 `json:"predicted_ms"`
	}
}

// complete passes on the text as it comes, and returns the closing event.
func (r *runner) complete(ctx context.Context, prompt string, o options, emit func(string) error) (completionEvent, error) {
	fields := o.completionFields()
	fields["prompt"], fields["stream"] = prompt, true
	response, err := r.send(ctx, "/completion", fields)
	if err != nil {
		return completionEvent{}, err
	}
	defer response.Close()
	for lines := bufio.NewReader(response); ; {
		var event completionEvent
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return event, r.explain(fmt.Errorf("the runtime's answer was cut short: %w", err))
		}
		data, isEvent := bytes.CutPrefix(line, []byte("data: "))
		if !isEvent {
			continue
		}
		if err := json.Unmarshal(data, &event); err != nil {
			return event, fmt.Errorf("the runtime's answer is not JSON: %w", err)
		}
		if event.Error != nil {
			return event, errors.New(event.Error.Message)
		}
		if event.Content != "" {
			err = emit(event.Content)
		}
		if err != nil || event.Stop {
			return event, err
		}
	}
}

// A runnerLog copies a runner's output to the front's, and keeps the end of it.
type runnerLog struct {
	mutex sync.Mutex
	tail  []byte
	onGPU bool
}

const logTailBytes = 4096

// offloaded is the line by which llama-server says that a model is on a GPU.
var offloaded = regexp.MustCompile(`offloaded [1-9]\d*/\d+ layers to GPU`)

func (l *runnerLog) Write(p []byte) (int, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.tail = append(l.tail, p...)
	l.onGPU = l.onGPU || offloaded.Match(l.tail)
	l.tail = l.tail[max(0, len(l.tail)-logTailBytes):]
	_, _ = os.Stderr.Write(p) // A closed log must not stop the runner.
	return len(p), nil
}

func (l *runnerLog) usesGPU() bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.onGPU
}

// cause is the runtime's error with the hint under it, or failing that its last line.
func (l *runnerLog) cause() string {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	text := "\n" + strings.TrimSpace(string(l.tail))
	if at := strings.LastIndex(text, "\nerror: "); at >= 0 {
		return strings.ReplaceAll(text[at+len("\nerror: "):], "\n", "; ")
	}
	return text[strings.LastIndexByte(text, '\n')+1:]
}
