package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os/exec"
	"time"
)

const (
	healthInterval = 10 * time.Millisecond
	// exitWait is how long after a broken connection the runner's exit still counts as its cause.
	exitWait = time.Second
)

// A runner is one llama-server process.
type runner struct {
	config  runnerConfig
	address string
	command *exec.Cmd
	log     runnerLog
	exited  chan struct{}
}

// checkModel asks the runtime whether the model could load, were the device empty.
func checkModel(ctx context.Context, program string, config runnerConfig) error {
	args := append(config.arguments(), "--check")
	output, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("the model did not load: %s (%w)", lastError(output), err)
	}
	return nil
}

// startRunner returns once the model is loaded. If ctx ends first, the process is stopped.
func startRunner(ctx context.Context, program string, config runnerConfig) (*runner, error) {
	address, err := freeLoopbackAddress()
	if err != nil {
		return nil, err
	}
	host, port, _ := net.SplitHostPort(address)
	args := append(config.arguments(), "--host", host, "--port", port)

	r := &runner{
		config:  config,
		address: address,
		command: exec.Command(program, args...),
		exited:  make(chan struct{}),
	}
	r.command.Stdout = &r.log
	r.command.Stderr = &r.log
	r.command.SysProcAttr = dieWithParent()
	slog.Info("starting the runtime", "command", r.command)
	if err := r.command.Start(); err != nil {
		return nil, fmt.Errorf("cannot start the runtime: %w", err)
	}
	go func() {
		_ = r.command.Wait() // The outcome is read from ProcessState.
		close(r.exited)
	}()

	if err := r.waitUntilLoaded(ctx); err != nil {
		return nil, err
	}
	return r, nil
}

func freeLoopbackAddress() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	defer listener.Close()
	return listener.Addr().String(), nil
}

func (r *runner) waitUntilLoaded(ctx context.Context) error {
	for !r.isHealthy(ctx) {
		select {
		case <-r.exited:
			return fmt.Errorf("the model did not load: %s", r.exitReason())
		case <-ctx.Done():
			r.stop()
			return ctx.Err()
		case <-time.After(healthInterval):
		}
	}
	return nil
}

// stop kills the process outright. No client is waiting for it, and it has nothing to save.
func (r *runner) stop() {
	_ = r.command.Process.Kill() // Fails only if it has exited already.
	<-r.exited
}

func (r *runner) hasExited() bool {
	select {
	case <-r.exited:
		return true
	default:
		return false
	}
}

func (r *runner) exitReason() string {
	return fmt.Sprintf("%s (%s)", r.log.lastError(), r.command.ProcessState)
}

// explain replaces the error of a broken connection with the runner's own, if the runner has died.
func (r *runner) explain(err error) error {
	if errors.Is(err, context.Canceled) {
		return err
	}
	select {
	case <-r.exited:
		return fmt.Errorf("the runtime stopped: %s", r.exitReason())
	case <-time.After(exitWait):
		return err
	}
}
