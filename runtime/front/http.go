package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

type front struct {
	settings  settings
	scheduler *scheduler
}

func newFront(s settings) *front {
	return &front{settings: s, scheduler: newScheduler(s.runner, s.maxQueue)}
}

func (f *front) handler(onLoopback bool) http.Handler {
	handler := f.routes()
	if onLoopback {
		handler = requireLocalName(handler)
	}
	handler = http.NewCrossOriginProtection().Handler(handler)
	return http.MaxBytesHandler(handler, maxBodyBytes)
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
		"POST /v1/completions":      f.openAICompletions,
		"POST /v1/chat/completions": f.openAICompletions,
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
	return writeJSON(w, object{"version": version})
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

// requireLocalName keeps out web pages that reach a loopback server by pointing their own domain
// at it, which is known as DNS rebinding.
func requireLocalName(next http.Handler) endpoint {
	return func(w http.ResponseWriter, r *http.Request) error {
		if !isLocalName(r.Host) {
			return failure(http.StatusForbidden,
				"host %q is not local; set OLLAMA_HOST to serve a network", r.Host)
		}
		next.ServeHTTP(w, r)
		return nil
	}
}

// isLocalName accepts what cannot be a public domain: an IP address, a name without a dot, or a
// name under a reserved top-level domain.
func isLocalName(hostPort string) bool {
	address := url.URL{Host: hostPort}
	host := strings.ToLower(address.Hostname())
	if _, err := netip.ParseAddr(host); err == nil {
		return true
	}
	lastDot := strings.LastIndexByte(host, '.')
	if lastDot < 0 {
		return true
	}
	switch host[lastDot+1:] {
	case "localhost", "local", "internal":
		return true
	}
	return false
}

// An endpoint returns its error instead of writing it. It may do so only before it has written
// anything else.
type endpoint func(http.ResponseWriter, *http.Request) error

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := e(w, r)
	clientHasLeft := r.Context().Err() != nil
	if err != nil && !clientHasLeft {
		writeError(w, r, err)
	}
}

func writeError(w http.ResponseWriter, r *http.Request, err error) {
	status := http.StatusInternalServerError
	if known, ok := errors.AsType[*statusError](err); ok {
		status = known.status
	}
	slog.Warn("request failed", "path", r.URL.Path, "status", status, "error", err)

	body := object{"error": err.Error()}
	isOpenAI := strings.HasPrefix(r.URL.Path, "/v1/")
	if isOpenAI {
		body["error"] = object{"message": err.Error(), "code": status}
	}
	w.Header().Set("Content-Type", jsonContentType)
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // Nobody is left to tell if this fails.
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
