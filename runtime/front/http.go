package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"regexp"
	"strings"
	"time"
)

type front struct {
	settings  settings
	scheduler *scheduler
}

func newFront(s settings) *front {
	return &front{settings: s, scheduler: newScheduler(s)}
}

func (f *front) handler(onLoopback bool) http.Handler {
	handler := f.routes()
	if onLoopback {
		handler = requireLocalName(handler)
	}
	handler = requireAllowedOrigin(f.settings.origins, handler)
	return http.MaxBytesHandler(logRequests(handler), maxBodyBytes)
}

// logRequests writes one line for each request.
func logRequests(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		started := time.Now()
		reply := &loggedReply{ResponseWriter: w, status: http.StatusOK}
		next.ServeHTTP(reply, r)

		facts := []any{"method", r.Method, "path", r.URL.Path, "status", reply.status,
			"duration", time.Since(started).Round(time.Microsecond), "client", r.RemoteAddr}
		if reply.err != nil {
			facts = append(facts, "error", reply.err)
		}
		slog.Info("request", facts...)
	}
}

type loggedReply struct {
	http.ResponseWriter
	status int
	err    error
}

func (l *loggedReply) WriteHeader(status int) {
	l.status = status
	l.ResponseWriter.WriteHeader(status)
}

// Unwrap lets an http.ResponseController reach the connection.
func (l *loggedReply) Unwrap() http.ResponseWriter { return l.ResponseWriter }

// logError adds the cause to the request's line in the log.
func logError(w http.ResponseWriter, err error) {
	if reply, isLogged := w.(*loggedReply); isLogged {
		reply.err = err
	}
}

func (f *front) routes() http.Handler {
	endpoints := map[string]endpoint{
		"GET /{$}":                  greet,
		"GET /api/version":          showVersion,
		"GET /api/tags":             f.tags,
		"GET /api/ps":               f.ps,
		"POST /api/show":            f.show,
		"POST /api/generate":        f.generate,
		"POST /api/chat":            f.chat,
		"POST /api/pull":            f.refusePull,
		"GET /v1/models":            f.openAIModels,
		"GET /v1/models/{name...}":  f.openAIModel,
		"POST /v1/completions":      f.openAICompletion,
		"POST /v1/chat/completions": f.openAIChat,
		"/":                         notFound,
	}
	mux := http.NewServeMux()
	for pattern, handler := range endpoints {
		mux.Handle(pattern, handler)
	}
	return mux
}

func greet(w http.ResponseWriter, _ *http.Request) error {
	_, err := io.WriteString(w, "Ollama is running")
	return err
}

func showVersion(w http.ResponseWriter, _ *http.Request) error {
	return writeJSON(w, object{"version": parsableVersion(version), "stamp": version})
}

// apiVersion is the release of Ollama against which the tests hold this program.
const apiVersion = "0.24.0"

var (
	startsWithRelease = regexp.MustCompile(`^\d+\.\d+\.\d+`)
	notAlphanumeric   = regexp.MustCompile(`[^0-9A-Za-z]+`)
)

// parsableVersion is for clients that compare versions. A build with no tag is stamped with a bare
// commit, so it gets a form that suits SemVer, PEP 440, and clients that cut at the first hyphen.
func parsableVersion(stamp string) string {
	if startsWithRelease.MatchString(stamp) {
		return stamp
	}
	return apiVersion + "-0+" + notAlphanumeric.ReplaceAllString(stamp, ".")
}

// refusePull also answers a mistyped name, since `ollama run` pulls whatever it does not find.
func (f *front) refusePull(http.ResponseWriter, *http.Request) error {
	return failure(http.StatusNotImplemented,
		"this server downloads no models: it serves those in %s, which `ollama list` shows",
		f.settings.models)
}

func notFound(_ http.ResponseWriter, r *http.Request) error {
	return failure(http.StatusNotFound, "this server has no %s %q", r.Method, r.URL.Path)
}

// An endpoint returns its error instead of writing it. It may do so only before it has written
// anything else.
type endpoint func(http.ResponseWriter, *http.Request) error

// statusClientLeft is what nginx and Ollama log when nobody is left to answer.
const statusClientLeft = 499

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := e(w, r)
	switch {
	case err == nil:
	case r.Context().Err() != nil:
		w.WriteHeader(statusClientLeft)
	default:
		writeError(w, r, err)
	}
}

func writeError(w http.ResponseWriter, r *http.Request, err error) {
	logError(w, err)
	body := object{"error": err.Error()}
	if strings.HasPrefix(r.URL.Path, "/v1/") {
		body = toOpenAIError(err)
	}
	w.Header().Set("Content-Type", jsonContentType)
	w.WriteHeader(statusOf(err))
	_ = json.NewEncoder(w).Encode(body) // Nobody is left to tell if this fails.
}

func statusOf(err error) int {
	if known, ok := errors.AsType[*statusError](err); ok {
		return known.status
	}
	return http.StatusInternalServerError
}

type statusError struct {
	status  int
	message string
}

func (e *statusError) Error() string { return e.message }

func failure(status int, format string, args ...any) error {
	return &statusError{status, fmt.Sprintf(format, args...)}
}

func badRequest(format string, args ...any) error {
	return failure(http.StatusBadRequest, format, args...)
}

// unsupported is for what would change the answer, and cannot be honoured.
func unsupported(field string) error {
	return badRequest("%q is not supported by this server; leave it out", field)
}
