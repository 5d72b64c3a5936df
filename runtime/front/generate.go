package main

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
)

// commonFields are those that /api/generate and /api/chat share.
type commonFields struct {
	Model     string          `json:"model"`
	Stream    *bool           `json:"stream"`
	KeepAlive *keepAlive      `json:"keep_alive"`
	Options   json.RawMessage `json:"options"`
}

func (c commonFields) isStreamed() bool {
	return c.Stream == nil || *c.Stream
}

type generateRequest struct {
	commonFields
	Prompt   string `json:"prompt"`
	System   string `json:"system"`
	Template string `json:"template"`
	Raw      bool   `json:"raw"`
	Context  []int  `json:"context"`
}

func (f *front) generate(w http.ResponseWriter, r *http.Request) error {
	var request generateRequest
	if err := readJSON(r, &request); err != nil {
		return err
	}
	needsTemplate := request.System != "" || request.Template != "" || len(request.Context) > 0
	if request.Raw && needsTemplate {
		return badRequest("raw mode does not support template, system, or context")
	}

	return f.answer(w, r, exchange{
		commonFields: request.commonFields,
		loadOnly:     request.Prompt == "",
		withContext:  !request.Raw,
		prompt:       request.render,
		wrap:         func(text string) object { return object{"response": text} },
	})
}

func (g generateRequest) render(ctx context.Context, m *model, run *runner) (string, error) {
	if g.Raw {
		return g.Prompt, nil
	}

	var earlier struct{ Content string }
	if len(g.Context) > 0 {
		if err := run.call(ctx, "/detokenize", object{"tokens": g.Context}, &earlier); err != nil {
			return "", err
		}
		m.examples = nil // The context already holds them.
	}

	var messages []message
	if g.System != "" {
		messages = append(messages, message{"system", g.System})
	}
	messages = append(messages, message{"user", g.Prompt})
	m.template = cmp.Or(g.Template, m.template)
	turn, err := chatPrompt(ctx, m, run, messages)
	return earlier.Content + turn, err
}

type chatRequest struct {
	commonFields
	Messages []message `json:"messages"`
}

func (f *front) chat(w http.ResponseWriter, r *http.Request) error {
	var request chatRequest
	if err := readJSON(r, &request); err != nil {
		return err
	}

	return f.answer(w, r, exchange{
		commonFields: request.commonFields,
		loadOnly:     len(request.Messages) == 0,
		prompt:       request.render,
		wrap: func(text string) object {
			return object{"message": message{"assistant", text}}
		},
	})
}

func (c chatRequest) render(ctx context.Context, m *model, run *runner) (string, error) {
	return chatPrompt(ctx, m, run, c.Messages)
}

// chatPrompt uses the store's template if there is one, and otherwise the one in the GGUF file.
func chatPrompt(ctx context.Context, m *model, run *runner, messages []message) (string, error) {
	messages = m.conversation(messages)
	if m.template != "" {
		return renderPrompt(m.template, messages)
	}
	var rendered struct{ Prompt string }
	err := run.call(ctx, "/apply-template", object{"messages": messages}, &rendered)
	return rendered.Prompt, err
}
