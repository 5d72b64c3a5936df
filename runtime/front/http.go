package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"reflect"
	"slices"
	"strings"
)

// maxBodyBytes matches the runtime's own limit.
const maxBodyBytes = 16 << 20

type front struct {
	settings  settings
	scheduler *scheduler
}

func newFront(s settings) *front {
	return &front{settings: s, scheduler: newScheduler(s.runner, s.maxQueue)}
}

type object = map[string]any

func (f *front) handler(onLoopback bool) http.Handler {
	routes := http.NewServeMux()
	for pattern, handle := range map[string]endpoint{
		"GET /{$}": func(w http.ResponseWriter, _ *http.Request) error {
			_, err := io.WriteString(w, "Ollama is running")
			return err
		},
		"GET /api/version": func(w http.ResponseWriter, _ *http.Request) error {
			return writeJSON(w, object{"version": version})
		},
		"GET /api/tags":             f.tags,
		"GET /api/ps":               f.ps,
		"POST /api/show":            f.show,
		"POST /api/generate":        f.generate,
		"POST /api/chat":            f.chat,
		"GET /v1/models":            f.openAIModels,
		"POST /v1/completions":      f.openAICompletions,
		"POST /v1/chat/completions": f.openAICompletions,
		"POST /api/pull": func(http.ResponseWriter, *http.Request) error {
			// The client's `run` pulls whatever it does not find, so this is the message a typo gets.
			return failure(http.StatusNotImplemented,
				"this server downloads no models: it serves those in %s, which `ollama list` shows", f.settings.models)
		},
		"/": func(_ http.ResponseWriter, r *http.Request) error {
			return failure(http.StatusNotFound, "this server has no %s %q", r.Method, r.URL.Path)
		},
	} {
		routes.Handle(pattern, handle)
	}
	guarded := endpoint(func(w http.ResponseWriter, r *http.Request) error {
		if onLoopback && !isLocalName(r.Host) {
			return failure(http.StatusForbidden, "host %q is not local; set OLLAMA_HOST to serve a network", r.Host)
		}
		routes.ServeHTTP(w, r)
		return nil
	})
	return http.MaxBytesHandler(http.NewCrossOriginProtection().Handler(guarded), maxBodyBytes)
}

// isLocalName keeps out web pages that reach a loopback server by pointing their own domain at it.
func isLocalName(hostPort string) bool {
	host := strings.ToLower((&url.URL{Host: hostPort}).Hostname())
	if _, err := netip.ParseAddr(host); err == nil {
		return true
	}
	dot := strings.LastIndexByte(host, '.')
	return dot < 0 || slices.Contains([]string{".localhost", ".local", ".internal"}, host[dot:])
}

// An endpoint returns its error instead of writing it. It may do so only before it has written anything else.
type endpoint func(http.ResponseWriter, *http.Request) error

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := e(w, r)
	if err == nil || r.Context().Err() != nil {
		return
	}
	status := http.StatusInternalServerError
	if known, ok := errors.AsType[*statusError](err); ok {
		status = known.status
	}
	slog.Warn("request failed", "path", r.URL.Path, "status", status, "error", err)
	body := object{"error": err.Error()}
	if strings.HasPrefix(r.URL.Path, "/v1/") {
		body["error"] = object{"message": err.Error(), "code": status}
	}
	w.Header().Set("Content-Type", "application/json; charset=utf-8")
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

func writeJSON(w http.ResponseWriter, value any) error {
	w.Header().Set("Content-Type", "application/json; charset=utf-8")
	return json.NewEncoder(w).Encode(value)
}

func readBody(r *http.Request) ([]byte, error) {
	body, err := io.ReadAll(r.Body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, failure(http.StatusRequestEntityTooLarge, "the request is larger than %d MiB", maxBodyBytes>>20)
	}
	return []byte(strings.TrimPrefix(string(body), "\uFEFF")), err
}

func readJSON(r *http.Request, into any) error {
	body, err := readBody(r)
	if err != nil {
		return err
	}
	if err := decodeHonoured(body, into); err != nil {
		return badRequest("invalid request: %v", err)
	}
	return nil
}

// decodeHonoured decodes an object into a struct and refuses any field that the struct lacks, so that nothing a
// client asks for is dropped in silence. An empty value asks for nothing, and clients send many.
func decodeHonoured(data []byte, into any) error {
	var fields object
	if err := json.Unmarshal(data, &fields); err != nil {
		return err
	}
	for _, known := range reflect.VisibleFields(reflect.TypeOf(into).Elem()) {
		name, _, _ := strings.Cut(known.Tag.Get("json"), ",")
		maps.DeleteFunc(fields, func(field string, _ any) bool { return strings.EqualFold(field, name) })
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		// As a schema, even an empty object asks for something: any JSON.
		if _, isObject := fields[name].(object); !isEmpty(fields[name]) || isObject && name == "format" {
			return fmt.Errorf("%q is not supported by this server; leave it out", name)
		}
	}
	return json.Unmarshal(data, into)
}

func isEmpty(value any) bool {
	switch value := value.(type) {
	case []any:
		return len(value) == 0
	case object:
		return len(value) == 0
	}
	return value == nil || reflect.ValueOf(value).IsZero()
}
