package main

import (
	"context"
	"encoding/json"
	"slices"
	"sort"
	"strings"
)

// A conversation is all that a template reads.
type conversation struct {
	messages []message
	tools    offeredTools
	think    thinking
	// suffix is the text after the place at which the model is to write.
	suffix string
}

// offeredTools are kept as the client wrote them, for the runtime, and decoded, for Go templates.
type offeredTools struct {
	raw     json.RawMessage
	decoded toolList
}

func (t *offeredTools) UnmarshalJSON(data []byte) error {
	t.raw = slices.Clone(data)
	return json.Unmarshal(data, &t.decoded)
}

func (t offeredTools) areGiven() bool { return len(t.decoded) > 0 }

type prompt struct {
	Text string `json:"prompt"`
	Tags tags   `json:"tags"`
}

// A chatTemplate is a Go template, or the Jinja template in the model's file.
type chatTemplate interface {
	capabilities() capabilities
	render(context.Context, *runner, conversation) (prompt, error)
}

type capabilities struct{ tools, insert, thinking bool }

// plainTemplate is Ollama's for a model that has none.
const plainTemplate = "{{ .Prompt }}"

// templateSource prefers the store's template to the file's.
func (m *model) templateSource() (source string, isJinja bool, err error) {
	// With a renderer, which is code in Ollama, the store's template is only a placeholder.
	if m.template != "" && m.config.Renderer == "" {
		return m.template, false, nil
	}
	metadata, err := m.metadata()
	if err != nil {
		return "", false, err
	}
	if inFile, _ := metadata[chatTemplateKey].(string); inFile != "" {
		return inFile, true, nil
	}
	return plainTemplate, false, nil
}

func (m *model) chatTemplate() (chatTemplate, error) {
	source, isJinja, err := m.templateSource()
	switch {
	case err != nil:
		return nil, err
	case isJinja:
		return jinjaTemplate(source), nil
	}
	return parseTemplate(source)
}

// A jinjaTemplate is rendered by the runtime.
type jinjaTemplate string

func (t jinjaTemplate) capabilities() capabilities {
	return capabilities{
		tools:    strings.Contains(string(t), "tools"),
		thinking: strings.Contains(string(t), "</think>"),
	}
}

func (jinjaTemplate) render(ctx context.Context, run *runner, c conversation) (prompt, error) {
	var messages []object
	for _, m := range c.messages {
		converted := toOpenAIMessage(m)
		converted["reasoning_content"] = m.Thinking
		converted["name"] = m.ToolName
		converted["tool_call_id"] = m.ToolCallID
		messages = append(messages, converted)
	}
	request := object{"messages": messages}
	if c.tools.areGiven() {
		request["tools"] = c.tools.raw
	}
	if c.think.isSet {
		request["chat_template_kwargs"] = object{
			"enable_thinking":  c.think.enabled,
			"reasoning_effort": c.think.level,
		}
	}

	var rendered prompt
	err := run.call(ctx, "/apply-template", request, &rendered)
	return rendered, err
}

// renderToFit drops the oldest messages until the prompt fits the context, as Ollama does. System
// messages and the last message always stay.
func renderToFit(
	ctx context.Context, t chatTemplate, run *runner, c conversation,
) (rendered prompt, err error) {
	fitsFrom := func(start int) bool {
		rendered, err = t.render(ctx, run, c.from(start))
		if err != nil {
			return false
		}
		var fits bool
		fits, err = run.hasRoomFor(ctx, rendered.Text)
		return fits
	}
	if fitsFrom(0) || err != nil {
		return rendered, err
	}

	starts := possibleStarts(t, c.messages)
	if len(starts) == 0 {
		return rendered, nil // The runtime refuses it, and says by how much it is too long.
	}
	// The last start is taken whether or not it fits, so it is left out of the search.
	first := sort.Search(len(starts)-1, func(i int) bool { return fitsFrom(starts[i]) })
	return t.render(ctx, run, c.from(starts[first]))
}

// possibleStarts are the places at which a shortened chat may start.
func possibleStarts(t chatTemplate, messages []message) []int {
	// Many Jinja templates refuse a chat that starts with an answer.
	_, needsQuestion := t.(jinjaTemplate)
	var starts []int
	for i, m := range messages {
		if i > 0 && (m.Role == "user" || !needsQuestion) {
			starts = append(starts, i)
		}
	}
	return starts
}

// from leaves out the messages before start, except system messages.
func (c conversation) from(start int) conversation {
	var kept []message
	for i, m := range c.messages {
		if i >= start || m.Role == "system" {
			kept = append(kept, m)
		}
	}
	c.messages = kept
	return c
}
