package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

// runnerClient ignores proxy settings. It reuses no connection: llama-server may close one just as
// a POST is sent on it, and a POST cannot be retried.
var runnerClient = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

type runnerError struct {
	Code    int
	Message string
}

type completionEvent struct {
	Content string
	// Parts is the content as the request's tags divide it. It is nil if there is nothing to divide.
	Parts *struct {
		Content   string
		Thinking  string           `json:"reasoning_content"`
		ToolCalls []openAIToolCall `json:"tool_calls"`
	}
	Stop     bool
	StopType string `json:"stop_type"`
	Error    *runnerError
	Timings  timings
}

type timings struct {
	Cached      int     `json:"cache_n"`
	Evaluated   int     `json:"prompt_n"`
	PromptMS    float64 `json:"prompt_ms"`
	Predicted   int     `json:"predicted_n"`
	PredictedMS float64 `json:"predicted_ms"`
}

func (t timings) promptTokens() int { return t.Cached + t.Evaluated }

func (r *runner) url(path string) string {
	return "http://" + r.address + path
}

// isHealthy is false until the runner listens and has loaded its model.
func (r *runner) isHealthy(ctx context.Context) bool {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, r.url("/health"), nil)
	if err != nil {
		return false
	}
	response, err := runnerClient.Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return false
	}
	return json.NewDecoder(response.Body).Decode(&object{}) == nil
}

// post returns the body of a successful response. A refusal becomes an error with its status.
func (r *runner) post(ctx context.Context, path string, body object) (io.ReadCloser, error) {
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(body); err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, r.url(path), &encoded)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")

	response, err := runnerClient.Do(request)
	if err != nil {
		return nil, r.explain(err)
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		return nil, readRefusal(response)
	}
	return response.Body, nil
}

func readRefusal(response *http.Response) error {
	var body struct{ Error runnerError }
	_ = json.NewDecoder(response.Body).Decode(&body) // If it has no message, the status is used.
	return failure(response.StatusCode, "%s", cmp.Or(body.Error.Message, response.Status))
}

func (r *runner) call(ctx context.Context, path string, body object, reply any) error {
	response, err := r.post(ctx, path, body)
	if err != nil {
		return err
	}
	defer response.Close()
	return json.NewDecoder(response).Decode(reply)
}

func (r *runner) tokenize(ctx context.Context, text string, asPrompt bool) ([]int, error) {
	var reply struct{ Tokens []int }
	err := r.call(ctx, "/tokenize", object{"content": text, "add_special": asPrompt}, &reply)
	return reply.Tokens, err
}

// hasRoomFor says whether the context holds the prompt and the first token of an answer.
func (r *runner) hasRoomFor(ctx context.Context, prompt string) (bool, error) {
	// A token has at least one byte, and a tokenizer adds at most a space and two tokens.
	const mostAdded = 3
	if len(prompt)+mostAdded < r.config.contextLength {
		return true, nil
	}
	tokens, err := r.tokenize(ctx, prompt, true)
	return len(tokens) < r.config.contextLength, err
}

// complete passes each event to emit as it comes, and returns the last.
func (r *runner) complete(
	ctx context.Context, fields object, emit func(completionEvent),
) (completionEvent, error) {
	fields["stream"] = true
	response, err := r.post(ctx, "/completion", fields)
	if err != nil {
		return completionEvent{}, err
	}
	defer response.Close()

	lines := bufio.NewReader(response)
	for {
		event, err := r.nextEvent(lines)
		if err != nil {
			return event, err
		}
		emit(event)
		if event.Stop {
			return event, nil
		}
	}
}

// nextEvent reads one server-sent event. An event that reports an error becomes that error.
func (r *runner) nextEvent(lines *bufio.Reader) (completionEvent, error) {
	var event completionEvent
	for {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return event, r.explain(fmt.Errorf("the runtime's answer was cut short: %w", err))
		}
		data, isEvent := bytes.CutPrefix(line, []byte("data: "))
		if !isEvent {
			continue
		}

		if err := json.Unmarshal(data, &event); err != nil {
			return event, fmt.Errorf("the runtime's answer is not JSON: %w", err)
		}
		if event.Error != nil {
			return event, failure(cmp.Or(event.Error.Code, http.StatusInternalServerError),
				"%s", event.Error.Message)
		}
		return event, nil
	}
}
