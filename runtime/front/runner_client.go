package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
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
	Content  string
	Stop     bool
	StopType string `json:"stop_type"`
	Error    *runnerError
	Timings  struct {
		Cached      int     `json:"cache_n"`
		Prompt      int     `json:"prompt_n"`
		PromptMS    float64 `json:"prompt_ms"`
		Predicted   int     `json:"predicted_n"`
		PredictedMS float64 `json:"predicted_ms"`
	}
}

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

// complete passes the text to emit as it comes, and returns the last event.
func (r *runner) complete(
	ctx context.Context, prompt string, opts options, emit func(string) error,
) (completionEvent, error) {
	fields := opts.completionFields()
	fields["prompt"] = prompt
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
		if event.Content != "" {
			if err := emit(event.Content); err != nil {
				return event, err
			}
		}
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
			return event, errors.New(event.Error.Message)
		}
		return event, nil
	}
}
