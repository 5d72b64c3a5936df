package main

import (
	"net/http"
	"sync"
	"time"
)

// writeTimeout is how long a client may leave a stream unread before it is cut off.
const writeTimeout = time.Minute

// A dialect is how one API writes an answer.
type dialect interface {
	whole(outcome) object

	// The rest are for a streamed answer.
	streamType() string
	part(message) string
	ending(outcome) string
	failure(error) string
}

func (f *front) answer(w http.ResponseWriter, r *http.Request, e exchange, d dialect) error {
	isStreamed := isOn(e.Stream) && !e.loadOnly && !e.RenderOnly
	if isStreamed {
		return f.streamAnswer(w, r, e, d)
	}

	result, err := f.run(r.Context(), e, func(message) {})
	if err != nil {
		return err
	}
	reply := d.whole(result)
	if result.prompt != nil {
		reply["_debug_info"] = object{"rendered_template": *result.prompt}
	}
	return writeJSON(w, reply)
}

func (f *front) streamAnswer(w http.ResponseWriter, r *http.Request, e exchange, d dialect) error {
	out := &stream{w: w, contentType: d.streamType()}
	defer out.writing.Wait()

	result, err := f.run(r.Context(), e, func(part message) { out.send(d.part(part)) })
	switch {
	case err == nil:
		out.send(d.ending(result))
	case out.started:
		logError(w, err)
		out.send(d.failure(err))
	default:
		return err // It can still set the status.
	}
	return nil
}

// A stream writes to a client in the background. So one that reads slowly, or never, does not keep
// a model busy. The length of an answer bounds what is held for it.
type stream struct {
	w           http.ResponseWriter
	contentType string
	started     bool
	writing     sync.WaitGroup

	mutex     sync.Mutex // guards the fields below
	backlog   []byte
	hasWriter bool
}

func (s *stream) send(text string) {
	if !s.started {
		s.w.Header().Set("Content-Type", s.contentType)
		s.started = true
	}

	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.backlog = append(s.backlog, text...)
	if !s.hasWriter {
		s.hasWriter = true
		s.writing.Go(s.writeBacklog)
	}
}

// writeBacklog ignores errors. A failed write ends the request's context, and with it the answer.
func (s *stream) writeBacklog() {
	control := http.NewResponseController(s.w)
	for text := s.takeBacklog(); text != nil; text = s.takeBacklog() {
		_ = control.SetWriteDeadline(time.Now().Add(writeTimeout))
		_, _ = s.w.Write(text)
		_ = control.Flush()
	}
}

// takeBacklog returns nil if there is none. The next send then starts another writer.
func (s *stream) takeBacklog() []byte {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	text := s.backlog
	s.backlog = nil
	s.hasWriter = text != nil
	return text
}
