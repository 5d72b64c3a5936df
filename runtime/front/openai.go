package main

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
)

func (f *front) openAIModels(w http.ResponseWriter, _ *http.Request) error {
	models, err := f.models()
	if err != nil {
		return err
	}
	listed := []object{}
	for _, m := range models {
		listed = append(listed, object{"id": m.name, "object": "model", "created": m.modified.Unix(), "owned_by": "library"})
	}
	return writeJSON(w, object{"object": "list", "data": listed})
}

// openAICompletions hands the request to the runtime, which speaks this protocol itself. The front adds what only
// the store knows: the model's system prompt, example messages and parameters.
func (f *front) openAICompletions(w http.ResponseWriter, r *http.Request) error {
	body, err := readBody(r)
	if err != nil {
		return err
	}
	var fields map[string]json.RawMessage
	var request struct {
		Model    string
		Messages []object
	}
	for _, into := range []any{&fields, &request} {
		if err := json.Unmarshal(body, into); err != nil {
			return badRequest("invalid request: %v", err)
		}
	}
	m, err := findModel(f.settings.models, request.Model)
	if err != nil {
		return err
	}
	opts, err := resolveOptions(f.settings.contextLength, m, nil)
	if err != nil {
		return err
	}
	merged := opts.completionFields()
	maps.DeleteFunc(fields, func(_ string, value json.RawMessage) bool { return string(value) == "null" })
	if fields["max_tokens"] != nil || fields["max_completion_tokens"] != nil {
		delete(merged, "n_predict")
	}
	for name, value := range fields {
		merged[name] = value
	}
	if len(request.Messages) > 0 {
		merged["messages"] = withOpening(m, request.Messages)
	}
	if body, err = json.Marshal(merged); err != nil {
		return err
	}

	run, release, err := f.scheduler.acquire(r.Context(), m, opts.launch(m), f.settings.keepAlive)
	if err != nil {
		return err
	}
	defer release()
	proxy := httputil.ReverseProxy{
		Transport: runnerClient.Transport,
		Rewrite: func(p *httputil.ProxyRequest) {
			p.SetURL(&url.URL{Scheme: "http", Host: run.address})
			p.Out.Header = http.Header{"Content-Type": {"application/json"}}
			p.Out.Body, p.Out.ContentLength, p.Out.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) { err = run.explain(cause) },
	}
	proxy.ServeHTTP(w, r)
	return err
}

// withOpening is model.conversation for messages that the front passes on unread.
func withOpening(m *model, messages []object) (all []any) {
	if role := messages[0]["role"]; role == "system" || role == "developer" {
		all, messages, m.system = []any{messages[0]}, messages[1:], ""
	}
	for _, opening := range m.conversation(nil) {
		all = append(all, opening)
	}
	for _, rest := range messages {
		all = append(all, rest)
	}
	return all
}
