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

// An exchange is a request to /api/generate or /api/chat, with what differs between the two.
type exchange struct {
	commonFields
	// loadOnly means there is no prompt. That loads the model, or with keep_alive 0 unloads it.
	loadOnly bool
	// withContext adds the tokens of prompt and answer, for the client to send with its next one.
	withContext bool
	prompt      func(context.Context, *model, *runner) (string, error)
	// wrap puts text in the field where this endpoint's clients look for it.
	wrap func(text string) object
}

// partialReply carries a part of a streamed answer.
func (e exchange) partialReply(text string) object {
	reply := e.wrap(text)
	reply["model"] = e.Model
	reply["created_at"] = time.Now().UTC()
	reply["done"] = false
	return reply
}

func (e exchange) finalReply(text string, totals object) object {
	reply := e.partialReply(text)
	reply["done"] = true
	maps.Copy(reply, totals)
	return reply
}

func (f *front) answer(w http.ResponseWriter, r *http.Request, e exchange) error {
	started := time.Now()
	m, err := findModel(f.settings.models, e.Model)
	if err != nil {
		return err
	}
	keep := *cmp.Or(e.KeepAlive, &f.settings.keepAlive)
	if e.loadOnly && keep == 0 {
		f.scheduler.unload(m)
		return writeJSON(w, e.finalReply("", object{"done_reason": "unload"}))
	}

	opts, err := resolveOptions(f.settings.contextLength, m, e.Options)
	if err != nil {
		return err
	}
	run, release, err := f.scheduler.acquire(r.Context(), m, opts.runnerConfig(m), keep)
	if err != nil {
		return err
	}
	defer release()
	loadDuration := time.Since(started)
	if e.loadOnly {
		return writeJSON(w, e.finalReply("", object{"done_reason": "load"}))
	}

	prompt, err := e.prompt(r.Context(), m, run)
	if err != nil {
		return err
	}
	stream := &lineWriter{w: w}
	text, totals, err := e.complete(r.Context(), run, prompt, opts, stream)
	if err != nil {
		return stream.fail(err)
	}

	totals["load_duration"] = loadDuration
	totals["total_duration"] = time.Since(started)
	if e.isStreamed() {
		return stream.write(e.finalReply("", totals))
	}
	return writeJSON(w, e.finalReply(text, totals))
}

// complete returns the whole answer and its totals. If the client asked for a stream, it also
// writes each part as it comes.
func (e exchange) complete(
	ctx context.Context, run *runner, prompt string, opts options, stream *lineWriter,
) (text string, totals object, err error) {
	var whole strings.Builder
	last, err := run.complete(ctx, prompt, opts, func(part string) error {
		whole.WriteString(part)
		if !e.isStreamed() {
			return nil
		}
		return stream.write(e.partialReply(part))
	})
	if err != nil {
		return "", nil, err
	}
	text = whole.String()
	totals = last.totals()

	if e.withContext {
		var all struct{ Tokens []int }
		if err := run.call(ctx, "/tokenize", object{"content": prompt + text}, &all); err != nil {
			return "", nil, err
		}
		totals["context"] = all.Tokens
	}
	return text, totals, nil
}

// totals translates llama-server's last event into Ollama's fields.
func (c completionEvent) totals() object {
	reason := "stop"
	if c.StopType == "limit" {
		reason = "length"
	}
	return object{
		"done_reason":          reason,
		"prompt_eval_count":    c.Timings.Cached + c.Timings.Prompt,
		"prompt_eval_duration": fromMilliseconds(c.Timings.PromptMS),
		"eval_count":           c.Timings.Predicted,
		"eval_duration":        fromMilliseconds(c.Timings.PredictedMS),
	}
}

func fromMilliseconds(milliseconds float64) time.Duration {
	return time.Duration(milliseconds * float64(time.Millisecond))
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

// fail returns the error while it can still set the status. After that, it goes into the stream.
func (l *lineWriter) fail(err error) error {
	if !l.started {
		return err
	}
	return l.write(object{"error": err.Error()})
}
