package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"time"
)

// A scheduler keeps one model loaded. Requests pass a turnstile in order of arrival; one that needs another
// model holds it until the loaded one falls idle, so a busy model cannot starve the rest.
type scheduler struct {
	program   string
	admitted  chan struct{}
	turnstile chan struct{}

	mutex  sync.Mutex
	loaded *resident
}

type resident struct {
	runner        *runner
	model         *model
	launch        launch
	contextLength int

	users   int
	idle    chan struct{} // closed when users falls to zero
	stay    keepAlive
	expires time.Time
	expiry  *time.Timer
}

func newScheduler(program string, maxQueue int) *scheduler {
	return &scheduler{program: program, admitted: make(chan struct{}, maxQueue), turnstile: make(chan struct{}, 1)}
}

// acquire returns a runner for the model, which stays loaded until release is called and for `stay` after.
func (s *scheduler) acquire(ctx context.Context, m *model, l launch, stay keepAlive) (_ *runner, release func(), _ error) {
	select {
	case s.admitted <- struct{}{}:
	default:
		return nil, nil, failure(http.StatusServiceUnavailable,
			"server busy: %d requests are in progress or waiting (OLLAMA_MAX_QUEUE); try again", cap(s.admitted))
	}
	r, err := s.take(ctx, m, l, stay)
	if err != nil {
		<-s.admitted
		return nil, nil, err
	}
	return r.runner, func() { s.release(r); <-s.admitted }, nil
}

func (s *scheduler) take(ctx context.Context, m *model, l launch, stay keepAlive) (*resident, error) {
	select {
	case s.turnstile <- struct{}{}:
		defer func() { <-s.turnstile }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	s.mutex.Lock()
	previous := s.loaded
	if previous != nil && previous.launch == l && !closed(previous.runner.exited) {
		defer s.mutex.Unlock()
		previous.join(m, stay)
		return previous, nil
	}
	s.mutex.Unlock()

	// A model that is plainly unusable must not push out one that works.
	next, err := plan(m, l)
	if err != nil {
		return nil, err
	}
	if previous != nil {
		select {
		case <-previous.idle: // Only the holder of the turnstile replaces this channel.
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		s.mutex.Lock()
		s.evict(previous)
		s.mutex.Unlock()
	}
	l.contextLength = next.contextLength
	if next.runner, err = startRunner(ctx, s.program, l.arguments()); err != nil {
		return nil, err
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.loaded = next
	next.join(m, stay)
	return next, nil
}

// plan caps the context at what the model was trained for, as Ollama does.
func plan(m *model, l launch) (*resident, error) {
	if m.hasAdapter {
		return nil, badRequest("model %q has a LoRA adapter, which this server cannot apply; merge it first", m.name)
	}
	metadata, err := readMetadata(m.weights)
	if err != nil {
		return nil, err
	}
	r := &resident{launch: l, contextLength: l.contextLength}
	if trained, _ := metadata[fmt.Sprint(metadata["general.architecture"], ".context_length")].(uint64); trained > 0 {
		r.contextLength = int(min(uint64(l.contextLength), trained))
	}
	return r, nil
}

func (r *resident) join(m *model, stay keepAlive) {
	if r.users == 0 {
		r.idle = make(chan struct{})
	}
	r.users++
	r.model, r.stay = m, stay
}

func (s *scheduler) release(r *resident) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if r.users--; r.users == 0 {
		close(r.idle)
		s.expireAfterStay(r)
	}
}

func (s *scheduler) expireAfterStay(r *resident) {
	if r.stay == 0 {
		s.evict(r)
		return
	}
	if r.expiry != nil {
		r.expiry.Stop()
	}
	r.expires = time.Now().Add(time.Duration(r.stay))
	r.expiry = time.AfterFunc(time.Duration(r.stay), func() {
		s.mutex.Lock()
		defer s.mutex.Unlock()
		if r.users == 0 && !time.Now().Before(r.expires) {
			s.evict(r)
		}
	})
}

// evict is called with the mutex held, so the next runner cannot start before this one has freed its memory.
func (s *scheduler) evict(r *resident) {
	if s.loaded != r {
		return
	}
	if r.expiry != nil {
		r.expiry.Stop()
	}
	r.runner.stop()
	s.loaded = nil
	slog.Info("unloaded", "model", r.model.name)
}

// unload stops the model now, or as soon as its requests have finished.
func (s *scheduler) unload(m *model) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if r := s.loaded; r != nil && r.launch.weights == m.weights {
		if r.stay = 0; r.users == 0 {
			s.evict(r)
		}
	}
}

// close is called once the clients are gone. It keeps the turnstile, so that nothing loads afterwards.
func (s *scheduler) close() {
	s.turnstile <- struct{}{}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.loaded != nil {
		s.evict(s.loaded)
	}
}

type status struct {
	model         *model
	expires       time.Time
	contextLength int
	onGPU         bool
}

func (s *scheduler) status() (status, bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	r := s.loaded
	if r == nil || closed(r.runner.exited) {
		return status{}, false
	}
	expires := r.expires
	if r.users > 0 {
		expires = time.Now().Add(time.Duration(r.stay))
	}
	return status{r.model, expires, r.contextLength, r.runner.log.usesGPU()}, true
}

func closed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}
