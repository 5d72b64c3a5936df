package main

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"strings"
	"time"
)

// common holds the fields that /api/generate and /api/chat share.
type common struct {
	Model     string          `json:"model"`
	Stream    *bool           `json:"stream"`
	KeepAlive *keepAlive      `json:"keep_alive"`
	Options   json.RawMessage `json:"options"`
}

// An exchange is what differs between /api/generate and /api/chat.
type exchange struct {
	common
	// loadOnly is a request with nothing to answer: it loads the model, or with keep_alive 0 unloads it.
	loadOnly bool
	prompt   func(context.Context, *model, *runner) (string, error)
	reply    func(text string) object
	// withContext returns the tokens of the whole exchange, for the client to send back with its next prompt.
	withContext bool
}

func (f *front) generate(w http.ResponseWriter, r *http.Request) error {
	var request struct {
		common
		Prompt   string `json:"prompt"`
		System   string `json:"system"`
		Template string `json:"template"`
		Raw      bool   `json:"raw"`
		Context  []int  `json:"context"`
	}
	if err := readJSON(r, &request); err != nil {
		return err
	}
	if request.Raw && (request.System != "" || request.Template != "" || len(request.Context) > 0) {
		return badRequest("raw mode does not support template, system, or context")
	}
	prompt := func(ctx context.Context, m *model, run *runner) (string, error) {
		if request.Raw {
			return request.Prompt, nil
		}
		messages := []message{{"user", request.Prompt}}
		if request.System != "" {
			messages = []message{{"system", request.System}, messages[0]}
		}
		var earlier struct{ Content string }
		if len(request.Context) > 0 {
			if err := run.call(ctx, "/detokenize", object{"tokens": request.Context}, &earlier); err != nil {
				return "", err
			}
			m.messages = nil // The context already holds the examples.
		}
		m.template = cmp.Or(request.Template, m.template)
		turn, err := chatPrompt(ctx, m, run, messages)
		return earlier.Content + turn, err
	}
	return f.answer(w, r, exchange{
		common: request.common, loadOnly: request.Prompt == "", prompt: prompt, withContext: !request.Raw,
		reply: func(text string) object { return object{"response": text} },
	})
}

func (f *front) chat(w http.ResponseWriter, r *http.Request) error {
	var request struct {
		common
		Messages []message `json:"messages"`
	}
	if err := readJSON(r, &request); err != nil {
		return err
	}
	return f.answer(w, r, exchange{
		common: request.common, loadOnly: len(request.Messages) == 0,
		prompt: func(ctx context.Context, m *model, run *runner) (string, error) {
			return chatPrompt(ctx, m, run, request.Messages)
		},
		reply: func(text string) object { return object{"message": message{"assistant", text}} },
	})
}

// chatPrompt uses the store's template where there is one, and otherwise the one inside the GGUF file.
func chatPrompt(ctx context.Context, m *model, run *runner, messages []message) (string, error) {
	messages = m.conversation(messages)
	if m.template != "" {
		return renderPrompt(m.template, messages)
	}
	var rendered struct{ Prompt string }
	err := run.call(ctx, "/apply-template", object{"messages": messages}, &rendered)
	return rendered.Prompt, err
}

func (f *front) answer(w http.ResponseWriter, r *http.Request, e exchange) error {
	ctx, started := r.Context(), time.Now()
	line := func(text string, extra object) object {
		line := e.reply(text)
		line["model"], line["created_at"], line["done"] = e.Model, time.Now().UTC(), extra != nil
		maps.Copy(line, extra)
		return line
	}
	m, err := findModel(f.settings.models, e.Model)
	if err != nil {
		return err
	}
	stay := *cmp.Or(e.KeepAlive, &f.settings.keepAlive)
	if e.loadOnly && stay == 0 {
		f.scheduler.unload(m)
		return writeJSON(w, line("", object{"done_reason": "unload"}))
	}
	opts, err := resolveOptions(f.settings.contextLength, m, e.Options)
	if err != nil {
		return err
	}
	run, release, err := f.scheduler.acquire(ctx, m, opts.launch(m), stay)
	if err != nil {
		return err
	}
	defer release()
	loadDuration := time.Since(started)
	if e.loadOnly {
		return writeJSON(w, line("", object{"done_reason": "load"}))
	}
	prompt, err := e.prompt(ctx, m, run)
	if err != nil {
		return err
	}

	streaming, out := e.Stream == nil || *e.Stream, &lineWriter{w: w}
	var whole strings.Builder
	end, err := run.complete(ctx, prompt, opts, func(text string) error {
		whole.WriteString(text)
		if !streaming {
			return nil
		}
		return out.write(line(text, nil))
	})
	if err != nil {
		return out.fail(err)
	}
	totals := end.totals()
	if e.withContext {
		var all struct{ Tokens []int }
		if err := run.call(ctx, "/tokenize", object{"content": prompt + whole.String()}, &all); err != nil {
			return out.fail(err)
		}
		totals["context"] = all.Tokens
	}
	totals["load_duration"], totals["total_duration"] = loadDuration, time.Since(started)
	if streaming {
		return out.write(line("", totals))
	}
	return writeJSON(w, line(whole.String(), totals))
}

func (c completionEvent) totals() object {
	reason := "stop"
	if c.StopType == "limit" {
		reason = "length"
	}
	return object{
		"done_reason":       reason,
		"prompt_eval_count": c.Timings.Cached + c.Timings.Prompt, "prompt_eval_duration": int64(c.Timings.PromptMS * 1e6),
		"eval_count": c.Timings.Predicted, "eval_duration": int64(c.Timings.PredictedMS * 1e6),
	}
}

// A lineWriter streams JSON objects, one a line.
type lineWriter struct {
	w       http.ResponseWriter
	started bool
}

func (l *lineWriter) write(line object) error {
	if !l.started {
		l.w.Header().Set("Content-Type", "application/x-ndjson")
		l.started = true
	}
	if err := json.NewEncoder(l.w).Encode(line); err != nil {
		return err
	}
	return http.NewResponseController(l.w).Flush()
}

// fail reports an error in the stream once the status line has gone out.
func (l *lineWriter) fail(err error) error {
	if !l.started {
		return err
	}
	return l.write(object{"error": err.Error()})
}
