package main

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"time"
)

// commonFields are those that /api/generate and /api/chat share.
type commonFields struct {
	Model      string          `json:"model"`
	Stream     *bool           `json:"stream"`
	KeepAlive  *keepAlive      `json:"keep_alive"`
	Options    object          `json:"options"`
	Format     json.RawMessage `json:"format"`
	Think      thinking        `json:"think"`
	Truncate   *bool           `json:"truncate"`
	Shift      *bool           `json:"shift"`
	Logprobs   bool            `json:"logprobs"`
	RenderOnly bool            `json:"_debug_render_only"`
}

// isOn reads a switch that is on by default.
func isOn(value *bool) bool {
	return value == nil || *value
}

type generateRequest struct {
	commonFields
	Prompt   string   `json:"prompt"`
	Suffix   string   `json:"suffix"`
	System   string   `json:"system"`
	Template string   `json:"template"`
	Raw      bool     `json:"raw"`
	Context  []int    `json:"context"`
	Images   []string `json:"images"`
}

func (f *front) generate(w http.ResponseWriter, r *http.Request) error {
	var request generateRequest
	if err := readJSON(r, &request); err != nil {
		return err
	}
	if len(request.Images) > 0 {
		return unsupported("images")
	}
	needsTemplate := request.System != "" || request.Template != "" || len(request.Context) > 0
	if request.Raw && needsTemplate {
		return badRequest("in raw mode the prompt is used as it is; leave out template, system and context")
	}

	e := request.exchange()
	e.returnsContext = !request.Raw
	return f.answer(w, r, e, ollamaDialect{model: request.Model})
}

func (g generateRequest) exchange() exchange {
	return exchange{
		commonFields: g.commonFields,
		loadOnly:     g.Prompt == "",
		messages:     g.messages,
		suffix:       g.Suffix,
		template:     g.Template,
		raw:          g.Raw,
		earlier:      g.Context,
	}
}

func (g generateRequest) messages(m *model) []message {
	examples := m.examples
	if len(g.Context) > 0 {
		examples = nil // The context already holds them.
	}
	system := systemMessage(cmp.Or(g.System, m.system))
	return slices.Concat(system, examples, []message{{Role: "user", Content: g.Prompt}})
}

type chatRequest struct {
	commonFields
	Messages []message    `json:"messages"`
	Tools    offeredTools `json:"tools"`
}

func (f *front) chat(w http.ResponseWriter, r *http.Request) error {
	var request chatRequest
	if err := readJSON(r, &request); err != nil {
		return err
	}
	return f.answer(w, r, request.exchange(), ollamaDialect{model: request.Model, isChat: true})
}

func (c chatRequest) exchange() exchange {
	return exchange{
		commonFields: c.commonFields,
		loadOnly:     len(c.Messages) == 0,
		messages:     func(m *model) []message { return m.chatHistory(c.Messages) },
		tools:        c.Tools,
	}
}

// ollamaDialect streams JSON objects, one a line.
type ollamaDialect struct {
	model  string
	isChat bool
}

func (ollamaDialect) streamType() string { return "application/x-ndjson" }

func (d ollamaDialect) part(said message) string {
	return toJSON(d.reply(said)) + "\n"
}

func (d ollamaDialect) ending(o outcome) string {
	o.said = message{}
	return toJSON(d.whole(o)) + "\n"
}

func (ollamaDialect) failure(err error) string {
	return toJSON(object{"error": err.Error()}) + "\n"
}

func (d ollamaDialect) whole(o outcome) object {
	reply := d.reply(o.said)
	reply["done"] = true
	reply["done_reason"] = o.reason
	if o.context != nil {
		reply["context"] = o.context
	}
	if o.promptTokens() > 0 {
		reply["total_duration"] = o.totalDuration
		reply["load_duration"] = o.loadDuration
		reply["prompt_eval_count"] = o.promptTokens()
		reply["prompt_eval_duration"] = fromMilliseconds(o.PromptMS)
		reply["eval_count"] = o.Predicted
		reply["eval_duration"] = fromMilliseconds(o.PredictedMS)
	}
	return reply
}

func (d ollamaDialect) reply(said message) object {
	reply := object{"model": d.model, "created_at": time.Now().UTC(), "done": false}
	if d.isChat {
		said.Role = "assistant"
		reply["message"] = said
		return reply
	}
	reply["response"] = said.Content
	if said.Thinking != "" {
		reply["thinking"] = said.Thinking
	}
	return reply
}

func fromMilliseconds(milliseconds float64) time.Duration {
	return time.Duration(milliseconds * float64(time.Millisecond))
}
