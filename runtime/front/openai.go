package main

import (
	"bytes"
	"encoding/json"
	"io"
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
		listed = append(listed, object{
			"id":       m.name,
			"object":   "model",
			"created":  m.modified.Unix(),
			"owned_by": "library",
		})
	}
	return writeJSON(w, object{"object": "list", "data": listed})
}

// An openAIRequest has the two fields that the front reads. The runtime checks all the others.
type openAIRequest struct {
	Model    string
	Messages []object

	fields map[string]json.RawMessage // every field, as the client wrote it
}

// openAICompletions hands the request to the runtime, which speaks this protocol itself. The front
// adds what only the store knows: the model's system prompt, example messages and parameters.
func (f *front) openAICompletions(w http.ResponseWriter, r *http.Request) error {
	request, err := readOpenAIRequest(r)
	if err != nil {
		return err
	}
	m, err := findModel(f.settings.models, request.Model)
	if err != nil {
		return err
	}
	opts, err := resolveOptions(f.settings.contextLength, m, nil)
	if err != nil {
		return err
	}
	body, err := json.Marshal(request.withDefaults(m, opts))
	if err != nil {
		return err
	}

	config := opts.runnerConfig(m)
	run, release, err := f.scheduler.acquire(r.Context(), m, config, f.settings.keepAlive)
	if err != nil {
		return err
	}
	defer release()
	return run.forward(w, r, body)
}

func readOpenAIRequest(r *http.Request) (openAIRequest, error) {
	var request openAIRequest
	body, err := readBody(r)
	if err != nil {
		return request, err
	}
	if err := json.Unmarshal(body, &request.fields); err != nil {
		return request, badRequest("invalid request: %v", err)
	}
	if err := json.Unmarshal(body, &request); err != nil {
		return request, badRequest("invalid request: %v", err)
	}
	return request, nil
}

// has counts null as absent.
func (o openAIRequest) has(name string) bool {
	value, found := o.fields[name]
	return found && string(value) != "null"
}

// withDefaults lays the client's fields over the model's options.
func (o openAIRequest) withDefaults(m *model, opts options) object {
	merged := opts.completionFields()
	// The runtime takes the lowest limit, so the model's would override a higher one.
	if o.has("max_tokens") || o.has("max_completion_tokens") {
		delete(merged, "n_predict")
	}
	for name, value := range o.fields {
		if o.has(name) {
			merged[name] = value
		}
	}
	if len(o.Messages) > 0 {
		merged["messages"] = openAIConversation(m, o.Messages)
	}
	return merged
}

// openAIConversation does what model.conversation does, for messages that are passed on unread.
func openAIConversation(m *model, messages []object) []any {
	var all []any
	if role := messages[0]["role"]; role == "system" || role == "developer" {
		all = append(all, messages[0])
		messages = messages[1:]
	} else if m.system != "" {
		all = append(all, message{"system", m.system})
	}
	for _, example := range m.examples {
		all = append(all, example)
	}
	for _, fromClient := range messages {
		all = append(all, fromClient)
	}
	return all
}

// forward sends the client's request to the runner with another body, and copies the reply back.
func (r *runner) forward(w http.ResponseWriter, request *http.Request, body []byte) error {
	var failed error
	proxy := httputil.ReverseProxy{
		Transport: runnerClient.Transport,
		Rewrite: func(p *httputil.ProxyRequest) {
			p.SetURL(&url.URL{Scheme: "http", Host: r.address})
			p.Out.Header = http.Header{"Content-Type": {"application/json"}}
			p.Out.Body = io.NopCloser(bytes.NewReader(body))
			p.Out.ContentLength = int64(len(body))
			p.Out.TransferEncoding = nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			failed = r.explain(err)
		},
	}
	proxy.ServeHTTP(w, request)
	return failed
}
