package main

import (
	"context"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"time"
)

// A scheduler keeps up to maxLoaded models loaded. A request for one of them goes straight to it.
// The others pass a turnstile in order of arrival, and hold it while they make room and load.
type scheduler struct {
	program   string
	maxLoaded int
	keepAlive keepAlive
	admitted  chan struct{} // holds a value for each request in progress or waiting
	turnstile chan struct{} // holds a value while a request is in it

	mutex  sync.Mutex     // guards loaded, and what it points to
	loaded []*loadedModel // the least recently used first
}

type loadedModel struct {
	runner *runner
	model  *model

	users int
	idle  chan struct{} // closed when users falls to zero
	// isLeaving turns new requests away, so that a busy model cannot starve the one that waits.
	isLeaving bool
	keepAlive keepAlive
	expires   time.Time
	timer     *time.Timer
}

func newScheduler(s settings) *scheduler {
	return &scheduler{
		program:   s.runner,
		maxLoaded: s.maxLoaded,
		keepAlive: s.keepAlive,
		admitted:  make(chan struct{}, s.maxQueue),
		turnstile: make(chan struct{}, 1),
	}
}

// acquire returns a runner for the model. It stays loaded until release is called, and for the
// time keep after that. With nil, that time stays what it was, or for a new runner is the default.
func (s *scheduler) acquire(
	ctx context.Context, m *model, config runnerConfig, keep *keepAlive,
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

func (s *scheduler) joinOrLoad(
	ctx context.Context, m *model, config runnerConfig, keep *keepAlive,
) (*loadedModel, error) {
	if loaded := s.join(m, config, keep); loaded != nil {
		return loaded, nil
	}
	select {
	case s.turnstile <- struct{}{}:
		defer func() { <-s.turnstile }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	// A request that was ahead of this one may have loaded it.
	if loaded := s.join(m, config, keep); loaded != nil {
		return loaded, nil
	}

	run, err := s.load(ctx, config)
	if err != nil {
		return nil, err
	}
	loaded := &loadedModel{runner: run, keepAlive: s.keepAlive}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.addUser(loaded, m, keep)
	return loaded, nil
}

// join makes the request a user of a suitable runner. It returns nil if there is none.
func (s *scheduler) join(m *model, config runnerConfig, keep *keepAlive) *loadedModel {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for _, l := range s.loaded {
		if l.runner.config == config && !l.isLeaving && !l.runner.hasExited() {
			s.addUser(l, m, keep)
			return l
		}
	}
	return nil
}

// addUser is called with the mutex held.
func (s *scheduler) addUser(l *loadedModel, m *model, keep *keepAlive) {
	if l.users == 0 {
		l.idle = make(chan struct{})
	}
	l.users++
	l.model = m
	if keep != nil {
		l.keepAlive = *keep
	}
	s.forget(l)
	s.loaded = append(s.loaded, l)
}

func (s *scheduler) forget(l *loadedModel) {
	s.loaded = slices.DeleteFunc(s.loaded, func(other *loadedModel) bool { return other == l })
}

// load starts a runner, and unloads others until there is room. The caller holds the turnstile.
func (s *scheduler) load(ctx context.Context, config runnerConfig) (*runner, error) {
	// A model that cannot load must not push out one that works.
	check := sync.OnceValue(func() error { return checkModel(ctx, s.program, config) })
	for {
		victim, mustGo := s.nextToUnload(config)
		if !mustGo {
			run, err := startRunner(ctx, s.program, config)
			if err == nil || victim == nil || ctx.Err() != nil {
				return run, err
			}
			// The other models may hold the memory that this one needs.
		}
		if err := check(); err != nil {
			return nil, err
		}
		if err := s.unloadWhenIdle(ctx, victim); err != nil {
			return nil, err
		}
	}
}

// nextToUnload returns the model that is least missed, if any is loaded, and whether it must go
// before this one is started.
func (s *scheduler) nextToUnload(config runnerConfig) (victim *loadedModel, mustGo bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for _, l := range s.loaded {
		if l.runner.config.weights.path == config.weights.path || l.runner.hasExited() {
			return l, true
		}
		if victim == nil || (victim.users > 0 && l.users == 0) {
			victim = l
		}
	}
	return victim, len(s.loaded) >= s.maxLoaded
}

func (s *scheduler) unloadWhenIdle(ctx context.Context, l *loadedModel) error {
	s.mutex.Lock()
	l.isLeaving = true
	idle := l.idle
	s.mutex.Unlock()

	select {
	case <-idle:
	case <-ctx.Done():
	}

	s.mutex.Lock()
	defer s.mutex.Unlock()
	l.isLeaving = false
	if err := ctx.Err(); err != nil {
		return err
	}
	s.evict(l)
	return nil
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
	if !slices.Contains(s.loaded, l) {
		return
	}
	l.stopTimer()
	l.runner.stop()
	s.forget(l)
	slog.Info("unloaded", "model", l.model.name)
}

// unload stops the model now, or as soon as its requests have finished.
func (s *scheduler) unload(m *model) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for _, l := range slices.Clone(s.loaded) {
		if l.runner.config.weights.path != m.weights.path {
			continue
		}
		l.keepAlive = 0
		if l.users == 0 {
			s.evict(l)
		}
	}
}

// close is called once the clients are gone. It keeps the turnstile, so that nothing loads later.
func (s *scheduler) close() {
	s.turnstile <- struct{}{}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for len(s.loaded) > 0 {
		s.evict(s.loaded[0])
	}
}

type modelStatus struct {
	model         *model
	expires       time.Time
	contextLength int
	memory        memoryUse
}

// status describes the loaded models, the most recently used first.
func (s *scheduler) status() []modelStatus {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	var all []modelStatus
	for _, l := range slices.Backward(s.loaded) {
		if l.runner.hasExited() {
			continue
		}
		expires := l.expires
		if l.users > 0 {
			expires = time.Now().Add(time.Duration(l.keepAlive))
		}
		all = append(all, modelStatus{
			model:         l.model,
			expires:       expires,
			contextLength: l.runner.config.contextLength,
			memory:        l.runner.log.memoryUse(),
		})
	}
	return all
}
