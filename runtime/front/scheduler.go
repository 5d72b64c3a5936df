package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"time"
)

// A scheduler keeps one model loaded. Requests pass a turnstile in order of arrival. One that needs
// another model holds the turnstile until the loaded model is idle, so that a busy model cannot
// starve the others.
type scheduler struct {
	program   string
	admitted  chan struct{} // holds a value for each request in progress or waiting
	turnstile chan struct{} // holds a value while a request is in it

	mutex  sync.Mutex // guards loaded, and what it points to
	loaded *loadedModel
}

type loadedModel struct {
	runner        *runner
	model         *model
	requested     runnerConfig
	contextLength int // may be less than was requested

	users     int
	idle      chan struct{} // closed when users falls to zero
	keepAlive keepAlive
	expires   time.Time
	timer     *time.Timer
}

func newScheduler(program string, maxQueue int) *scheduler {
	return &scheduler{
		program:   program,
		admitted:  make(chan struct{}, maxQueue),
		turnstile: make(chan struct{}, 1),
	}
}

// acquire returns a runner for the model. It stays loaded until release is called, and for the
// time keep after that.
func (s *scheduler) acquire(
	ctx context.Context, m *model, config runnerConfig, keep keepAlive,
) (run *runner, release func(), err error) {
	select {
	case s.admitted <- struct{}{}:
	default:
		return nil, nil, failure(http.StatusServiceUnavailable,
			"server busy: %d requests are in progress or waiting (OLLAMA_MAX_QUEUE); try again",
			cap(s.admitted))
	}

	loaded, err := s.joinOrLoad(ctx, m, config, keep)
	if err != nil {
		<-s.admitted
		return nil, nil, err
	}
	release = func() {
		s.leave(loaded)
		<-s.admitted
	}
	return loaded.runner, release, nil
}

// joinOrLoad waits at the turnstile, and then makes the request a user of a suitable runner.
func (s *scheduler) joinOrLoad(
	ctx context.Context, m *model, config runnerConfig, keep keepAlive,
) (*loadedModel, error) {
	select {
	case s.turnstile <- struct{}{}:
		defer func() { <-s.turnstile }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}

	s.mutex.Lock()
	current := s.loaded
	if current != nil && current.canServe(config) {
		defer s.mutex.Unlock()
		current.join(m, keep)
		return current, nil
	}
	s.mutex.Unlock()

	next, err := s.replace(ctx, current, m, config)
	if err != nil {
		return nil, err
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.loaded = next
	next.join(m, keep)
	return next, nil
}

// replace starts a runner in place of the current one, if any. The caller holds the turnstile.
func (s *scheduler) replace(
	ctx context.Context, current *loadedModel, m *model, requested runnerConfig,
) (*loadedModel, error) {
	// This comes first, so that a model that is plainly unusable cannot push out one that works.
	config, err := fitToModel(requested, m)
	if err != nil {
		return nil, err
	}

	if current != nil {
		select {
		case <-current.idle: // Only the holder of the turnstile replaces this channel.
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		s.mutex.Lock()
		s.evict(current)
		s.mutex.Unlock()
	}

	run, err := startRunner(ctx, s.program, config.arguments())
	if err != nil {
		return nil, err
	}
	return &loadedModel{runner: run, requested: requested, contextLength: config.contextLength}, nil
}

// fitToModel caps the context at what the model was trained for, as Ollama does. It fails for a
// model that has an adapter or cannot be read.
func fitToModel(config runnerConfig, m *model) (runnerConfig, error) {
	if m.hasAdapter {
		return config, badRequest(
			"model %q has a LoRA adapter, which this server cannot apply; merge it first", m.name)
	}
	metadata, err := readMetadata(m.weights)
	if err != nil {
		return config, err
	}

	key := fmt.Sprint(metadata["general.architecture"], ".context_length")
	trained, _ := metadata[key].(uint64)
	if trained > 0 && trained < uint64(config.contextLength) {
		config.contextLength = int(trained)
	}
	return config, nil
}

func (l *loadedModel) canServe(config runnerConfig) bool {
	return l.requested == config && !l.runner.hasExited()
}

func (l *loadedModel) join(m *model, keep keepAlive) {
	if l.users == 0 {
		l.idle = make(chan struct{})
	}
	l.users++
	l.model = m
	l.keepAlive = keep
}

func (l *loadedModel) stopTimer() {
	if l.timer != nil {
		l.timer.Stop()
	}
}

func (s *scheduler) leave(l *loadedModel) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	l.users--
	if l.users == 0 {
		close(l.idle)
		s.evictAfterKeepAlive(l)
	}
}

// evictAfterKeepAlive is called with the mutex held.
func (s *scheduler) evictAfterKeepAlive(l *loadedModel) {
	wait := time.Duration(l.keepAlive)
	if wait == 0 {
		s.evict(l)
		return
	}

	l.stopTimer()
	l.expires = time.Now().Add(wait)
	l.timer = time.AfterFunc(wait, func() {
		s.mutex.Lock()
		defer s.mutex.Unlock()
		// Another request may have come since the timer was set.
		hasExpired := !time.Now().Before(l.expires)
		if l.users == 0 && hasExpired {
			s.evict(l)
		}
	})
}

// evict is called with the mutex held, so the next runner cannot start before this one has freed
// its memory.
func (s *scheduler) evict(l *loadedModel) {
	if s.loaded != l {
		return
	}
	l.stopTimer()
	l.runner.stop()
	s.loaded = nil
	slog.Info("unloaded", "model", l.model.name)
}

// unload stops the model now, or as soon as its requests have finished.
func (s *scheduler) unload(m *model) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	l := s.loaded
	if l == nil || l.requested.weights != m.weights {
		return
	}
	l.keepAlive = 0
	if l.users == 0 {
		s.evict(l)
	}
}

// close is called once the clients are gone. It keeps the turnstile, so that nothing loads later.
func (s *scheduler) close() {
	s.turnstile <- struct{}{}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.loaded != nil {
		s.evict(s.loaded)
	}
}

type modelStatus struct {
	model         *model
	expires       time.Time
	contextLength int
	onGPU         bool
}

// status describes the loaded model. It returns false if there is none.
func (s *scheduler) status() (modelStatus, bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	l := s.loaded
	if l == nil || l.runner.hasExited() {
		return modelStatus{}, false
	}

	expires := l.expires
	if l.users > 0 {
		expires = time.Now().Add(time.Duration(l.keepAlive))
	}
	return modelStatus{
		model:         l.model,
		expires:       expires,
		contextLength: l.contextLength,
		onGPU:         l.runner.log.usesGPU(),
	}, true
}
